"""GStreamer's RTSP server on loopback, showing one colour: rtsp_server.py PORT COLOUR. It runs in Debian's Python."""

import sys

import gi

gi.require_version("Gst", "1.0")
gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtspServer  # noqa: E402

Gst.init(None)
factory = GstRtspServer.RTSPMediaFactory()
factory.set_launch(
    f"( videotestsrc is-live=true pattern={sys.argv[2]} ! video/x-raw,format=I420,width=64,height=64,framerate=50/1 "
    "! jpegenc ! rtpjpegpay name=pay0 )"
)
server = GstRtspServer.RTSPServer(address="127.0.0.1", service=sys.argv[1])
server.get_mount_points().add_factory("/live", factory)
assert server.attach(None)
print(server.get_bound_port(), flush=True)
GLib.MainLoop().run()
