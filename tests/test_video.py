"""Video from files, pipes and servers on loopback, and all that is made of it."""

import contextlib
import http.server
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import ROOT, contents, run_cli
from squares import BLUE, FILES, GREEN, MODEL, RED, make_squares, square

from darknet_py import DarknetError, Network
from darknet_py.api.ports import PicturePort
from darknet_py.formats.film import writing_video
from darknet_py.formats.video import Video
from darknet_py.support.addresses import without_secrets

av = pytest.importorskip("av")
DEMO = "detector", "demo", *FILES
PATIENCE = 60  # seconds, after which a test that would hang fails


@pytest.fixture(autouse=True)
def net(here):
    make_squares()
    write_clip("clip.mp4", [square(RED)] * 3 + [square(BLUE, 3, 2)] * 3)
    return Network.load(*MODEL, data="obj.data")


def write_clip(name, frames, milliseconds=None, rotation=0, mirrored=False, pixel_shape=1):
    with av.open(name, "w") as container:
        stream = container.add_stream("h264", 10, {"crf": "5", "bf": "0"}, time_base=Fraction(1, 1000))
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_shape)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for pixels, stamp in zip(frames, milliseconds or range(0, 100 * len(frames), 100), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = stamp, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def read_back(name):
    """By OpenCV: each frame's milliseconds and RGB."""
    capture, result = cv2.VideoCapture(str(name)), []
    while (frame := capture.read()[1]) is not None:
        result.append((round(capture.get(cv2.CAP_PROP_POS_MSEC)), frame[..., ::-1]))
    return result


def out_of_patience():
    deadline = time.monotonic() + PATIENCE
    return lambda: time.monotonic() > deadline


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(handler):
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def test_demo_prints_each_frame_as_darknet_does():
    output = run_cli(*DEMO, "clip.mp4", "-ext_output").stdout
    red = "red: 100% \t(left_x:    0   top_y:    0   width:   16   height:   16)"
    blue = "blue: 100% \t(left_x:   48   top_y:   32   width:   16   height:   16)"
    expected = "".join(f"Objects:\n\n{line}\n\nFPS:N \t AVG_FPS:N\n" for line in [red] * 3 + [blue] * 3)
    assert re.sub(r"FPS:\d+\.\d", "FPS:N", output) == expected
    assert "Objects:\n\nblue: 100% \n\n" in run_cli(*DEMO, "clip.mp4").stdout


def test_prefix_saves_frames_and_spares_the_users_own():
    run_cli(*DEMO, "clip.mp4", "-prefix", "stills/a", "-dontdraw_bbox")
    assert sorted(os.listdir("stills")) == [f"a_0000000{n}.jpg" for n in range(1, 7)]
    assert np.abs(cv2.imread("stills/a_00000004.jpg")[..., ::-1] - square(BLUE, 3, 2).astype(int)).mean() < 2
    run_cli(*DEMO, "clip.mp4", "-prefix", "stills/a")
    assert np.abs(cv2.imread("stills/a_00000004.jpg")[..., ::-1] - square(BLUE, 3, 2).astype(int)).mean() > 5
    Path("stills/a_00000005.jpg").write_text("mine")
    before = contents(".")
    assert "would be lost" in run_cli(*DEMO, "clip.mp4", "-prefix", "stills/a", status=1).stderr
    assert contents(".") == before
    Path("stills/a_00000005.jpg").unlink()
    write_clip("short.mp4", [square(RED)] * 2)
    run_cli(*DEMO, "short.mp4", "-prefix", "stills/a")
    assert len(os.listdir("stills")) == 2


def test_uneven_times_and_a_phones_rotation_are_kept():
    times = [0, 40, 80, 500, 530, 2000]
    write_clip("phone.mp4", [square(GREEN, size=(96, 64))] * 6, times, rotation=-90)
    run_cli("detect", *MODEL, "phone.mp4", "--no-boxes")
    entries, written, upright = (
        json.loads(Path("predictions.json").read_text()),
        read_back("predictions.mp4"),
        read_back("phone.mp4")[0][1],
    )
    assert [1000 * entry["seconds"] for entry in entries] == [stamp for stamp, _ in written] == times
    assert upright.shape == (96, 64, 3) and np.abs(written[0][1] - upright.astype(int)).mean() < 2
    assert entries[0]["objects"][0]["relative_coordinates"]["center_x"] == 0.875


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_any_orientation_and_the_pixels_shape_are_kept(net, turns, mirrored):
    stored = square(GREEN, 1, 0, size=(96, 64))
    write_clip("a.mp4", [stored] * 2, rotation=90 * turns, mirrored=mirrored, pixel_shape=Fraction(4, 3))
    frames, shown = list(net.detect_video("a.mp4", annotated="b.mp4")), np.rot90(stored, turns)
    assert np.abs(frames[1].pixels - (shown[:, ::-1] if mirrored else shown).astype(int)).mean() < 2
    with av.open("b.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3) ** (-1) ** turns


def test_an_action_cameras_rate_fits_an_avi_file():
    with writing_video(Path("a.avi"), Fraction(120000, 1001)) as film:
        for number in range(3):
            film.add(square(RED), number / 120)
    assert cv2.VideoCapture("a.avi").get(cv2.CAP_PROP_FPS) == pytest.approx(119.88, abs=0.01)


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".avi", ".mkv", ".mov", ".mpg", ".wmv", ".flv", ".ts"])
def test_each_kind_of_video_is_written_from_pictures_of_an_odd_size(net, suffix):
    for number in range(4):
        cv2.imwrite(f"{number}.png", np.full((45, 67, 3), (40, 90, 200), np.uint8))
    for _ in range(2):  # the second replaces the first
        assert len(list(net.detect_video("%d.png", annotated=f"out{suffix}", draw=False))) == 4
    frames = read_back(f"out{suffix}")
    assert len(frames) == 4 and np.abs(frames[-1][1] - np.array((200, 90, 40))).max() < 8
    with av.open(f"out{suffix}") as container:  # what browsers play
        context = container.streams.video[0].codec_context
        assert context.pix_fmt == "yuv420p" and context.name == {".mp4": "h264", ".webm": "vp8"}.get(
            suffix, context.name
        )


def test_a_pipe_is_answered_as_it_comes_and_a_killed_run_keeps_its_work():
    command = [sys.executable, "-m", "darknet_py", "detect", *MODEL, "-", "--json-lines", "-", "--out", "all.json"]
    frame = b"FRAME\n" + cv2.cvtColor(square(RED), cv2.COLOR_RGB2YUV_I420).tobytes()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        (watchdog := threading.Timer(PATIENCE, process.kill)).start()
        process.stdin.write(b"YUV4MPEG2 W64 H64 F5:1 Ip A1:1 C420jpeg\n")
        for number in range(1, 31):
            process.stdin.write(frame), process.stdin.flush()
            entry = json.loads(process.stdout.readline())
            assert (entry["frame_id"], entry["seconds"]) == (number, (number - 1) / 5)
        process.kill(), watchdog.cancel()
    [kept], [film] = Path().glob("all.partial-*.json"), Path().glob("predictions.partial-*.mp4")
    assert [entry["objects"][0]["class_id"] for entry in json.loads(kept.read_text())] == [0] * 30
    assert len(read_back(film)) >= 20


def test_a_silent_pipe_can_be_stopped(net):
    os.mkfifo("silent")
    with open("silent", "r+b", buffering=0), pytest.raises(DarknetError, match="stopped before"):
        next(net.detect_video("silent", stop=lambda: True))


def test_a_file_over_http_ends_and_its_password_is_never_shown():
    with serving(http.server.SimpleHTTPRequestHandler) as port:
        address = f"http://me:sesame@127.0.0.1:{port}"
        whole = run_cli(*DEMO, f"{address}/clip.mp4?token=sesame", f"{address}/spare", "--json-lines", "a.jsonl")
        absent = run_cli(*DEMO, f"{address}/none.mp4", status=1)
    lines = Path("a.jsonl").read_text()
    assert [json.loads(line)["objects"][0]["name"] for line in lines.splitlines()] == ["red"] * 3 + ["blue"] * 3
    assert "404" in absent.stderr and "sesame" not in whole.output + absent.output + lines
    assert not list(Path().glob("predictions*"))
    for words in (["detect", MODEL[0]], DEMO[:-1]):  # without the weights
        assert "sesame" not in run_cli(*words, address, status=2).output
    assert without_secrets("rtsp://a:p@s/s@cam/x") == "rtsp://***@cam/x"
    assert without_secrets("rtsp://cam/user=a_password=b_channel=1") == "rtsp://cam/user=a_password=***"


@pytest.mark.parametrize("pause", [0, 0.1])
def test_a_reply_of_no_length_is_a_file_unless_it_comes_as_it_is_filmed(pause):
    header = b"YUV4MPEG2 W64 H64 F10:1 Ip A1:1 C420jpeg\n"

    class Relay(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200), self.end_headers(), self.wfile.write(header)
            with contextlib.suppress(OSError):
                for _ in range(50):
                    self.wfile.write(b"FRAME\n" + bytes(64 * 96)), time.sleep(pause)

    with serving(Relay) as port, contextlib.closing(Video(f"http://127.0.0.1:{port}/")) as video:
        assert video.live if pause else not video.live and len(list(video.frames())) == 50


def test_a_slow_caller_gets_the_newest_frame_of_a_live_stream(net):
    turned, sent = threading.Event(), threading.Event()

    class Camera(http.server.BaseHTTPRequestHandler):
        def show(self, colour):
            jpeg = cv2.imencode(".jpg", square(colour)[..., ::-1])[1].tobytes()
            self.wfile.write(b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg))

        def do_GET(self):
            if turned.is_set():  # it is back for more, so it has read all
                sent.set()
                return self.send_error(503)
            self.send_response(200), self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=b")
            self.end_headers()
            while not turned.wait(0.005):
                self.show(RED)
            return [self.show(colour) for colour in [GREEN] * 20 + [BLUE] * 3]

    with serving(Camera) as port:
        frames = net.detect_video(f"http://127.0.0.1:{port}/", stop=out_of_patience())
        assert next(frames).detections[0].name == "red"
        turned.set(), sent.wait(PATIENCE)
        assert next(frames).detections[0].name == "blue"
        frames.close()


@contextlib.contextmanager
def rtsp_server(port, colour):
    command = ["/usr/bin/python3", Path(__file__).with_name("rtsp_server.py"), str(port), colour]
    if not os.path.exists(command[0]):
        pytest.skip("needs Debian's Python")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not (bound := server.stdout.readline()):
                assert re.search("No module named|not available", fault := server.stderr.read()), fault
                pytest.skip("needs GStreamer's RTSP server: see .ci/run")
            yield int(bound)
        finally:
            server.kill()


def test_an_rtsp_stream_survives_a_restart_of_its_server(net, caplog):
    with rtsp_server(0, "red") as port:
        address = f"rtsp://me:sesame@127.0.0.1:{port}/live"
        frames = net.detect_video(address, annotated="a.mp4", stop=out_of_patience())
        seen = [next(frames) for _ in range(3)]
    with rtsp_server(port, "blue"):
        while seen[-1].detections[0].name == "red":
            seen.append(next(frames))
        frames.close()
    assert seen[0].detections[0].name == "red" and seen[-1].detections[0].name == "blue"
    assert (np.diff([frame.seconds for frame in seen]) > 0).all() and len(read_back("a.mp4")) == len(seen)
    assert "reconnected" in caplog.text and "sesame" not in caplog.text


def test_the_ports_carry_json_and_pictures(net, caplog):
    ports = {"json_port": free_port(), "mjpeg_port": free_port()}
    next(frames := net.detect_video("clip.mp4", draw=False, **ports))
    clients = [socket.create_connection(("127.0.0.1", port), PATIENCE).makefile("rb") for port in ports.values()]
    assert [client.readline() for client in clients] == [b"HTTP/1.0 200 OK\r\n"] * 2
    with pytest.raises(DarknetError, match="Cannot listen"):
        next(net.detect_video("clip.mp4", json_port=ports["json_port"]))
    list(frames)
    text, pictures = (client.read().partition(b"\r\n\r\n")[2] for client in clients)
    assert [entry["objects"][0]["name"] for entry in json.loads(text)] == ["red"] * 3 + ["blue"] * 3
    last = pictures.split(b"--mjpegstream")[-2].partition(b"\r\n\r\n")[2]
    shown = cv2.imdecode(np.frombuffer(last, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert shown[40, 56].tolist() == pytest.approx(BLUE, abs=8)
    assert caplog.text.count("on 127.0.0.1, port") == 2


def test_a_client_that_reads_nothing_holds_up_nobody():
    noise = np.random.default_rng(0).integers(256, size=(1500, 1500, 3), dtype=np.uint8)
    with PicturePort("127.0.0.1", 0) as port, socket.create_connection(port.server_address) as stalled:
        stalled.recv(1)
        for _ in range(1000):  # gigabytes, which no socket holds
            port.send(noise)
        port.send(square(RED))
        with socket.create_connection(port.server_address, PATIENCE) as prompt:
            length = next(line for line in prompt.makefile("rb") if line.startswith(b"Content-Length"))
    assert int(length.split()[1]) < 2000


def test_training_shows_its_chart(monkeypatch):
    shown = []
    monkeypatch.setattr(PicturePort, "send", lambda port, picture: shown.append((port.server_address, picture)))
    run_cli("detector", "train", *FILES, "-mjpeg_port", port := free_port())
    assert shown[-1][0] == ("127.0.0.1", port) and np.array_equal(shown[-1][1][..., ::-1], cv2.imread("chart.png"))


def test_benchmark_repeats_the_first_frame_and_writes_nothing():
    before, output = contents("."), run_cli(*DEMO, "clip.mp4", "-benchmark", "-time_limit_sec", 1).stdout
    assert output.count("AVG_FPS") > 6 and contents(".") == before


def test_without_pyav_only_video_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install av" in run_cli(*DEMO, "clip.mp4", status=1).stderr
    assert "red:" in run_cli("detector", "test", *FILES, "red.png").stdout


def test_the_manuals_tracker_counts_what_crosses_the_line(capsys):
    pytest.importorskip("motpy")
    [script] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/video.md").read_text(), re.S)
    shoe, frames = cv2.imread(str(ROOT / "data/scene.png"))[..., ::-1], []
    network = ROOT / "cfg/fashion-detector.cfg", ROOT / "data/fashion-detector.weights"
    left, top, right, bottom = map(round, Network.load(*network).detect(shoe)[0].box)
    shoe = cv2.resize(shoe[top:bottom, left:right], (56, 56))
    for step in range(40):  # two cross the middle, and a third stays on the left
        frames.append(np.zeros((256, 256, 3), np.uint8))
        for x, y in ((20 + 4 * step, 10), (40 + 3 * step, 100), (10 + step // 2, 190)):
            frames[-1][y : y + 56, x : x + 56] = shoe
    write_clip("street.mp4", frames)
    Path("yolo.cfg").write_bytes(network[0].read_bytes()), Path("yolo.weights").write_bytes(network[1].read_bytes())
    exec(script, {})
    assert capsys.readouterr().out == "3 objects, of which 2 crossed from left to right\n"
