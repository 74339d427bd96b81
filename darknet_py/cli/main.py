"""The darknet-py program: its commands, and how faults reach the user."""

import contextlib
import errno
import io
import logging
import os
import sys
from typing import Any

import click

from darknet_py.cli import aliases, commands, spelling
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.version import __version__

_OUT_OF_MEMORY = (
    "Out of memory. Use smaller images or fewer --threads, or in [net] raise subdivisions or lower the size."
)


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with contextlib.suppress(OSError):  # a closed pipe must not stop a save
            tqdm.write(record.getMessage(), file=sys.stderr)  # above any progress bar


class _Program(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["words"] = args[::-1]
        args, ctx.meta["remarks"] = spelling.rewritten(self, args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:  # click takes an unknown -word for the letters -w, -o, -r and -d
            whole = next((word for word in ctx.meta["words"] if word.startswith(error.option_name)), error.option_name)
            raise click.NoSuchOption(whole, possibilities=error.possibilities, ctx=error.ctx) from None
        except DarknetError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException(_OUT_OF_MEMORY) from None
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise  # click ends quietly
            raise click.ClickException(
                f"{error.filename}: {error.strerror}." if error.filename else str(error)
            ) from None
        except Exception as error:
            if type(error).__module__ == "cv2" and "alloc" in str(error):
                raise click.ClickException(_OUT_OF_MEMORY) from None
            raise


@click.group(
    cls=_Program, commands=[*commands.ALL, *aliases.ALL], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="darknet-py")
def main() -> None:
    """Train and run Darknet networks, from their own .cfg, .data and .weights files.

    \b
    darknet-py train cfg/fashion.cfg --max-batches 500
    darknet-py detect
    """
    # The cores belong to our own thread pool, and we report unreadable images ourselves.
    threads = {"OPENBLAS_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
    for name, value in (threads | {"OPENCV_LOG_LEVEL": "OFF", "OPENCV_FFMPEG_LOGLEVEL": "-8"}).items():
        os.environ.setdefault(name, value)
    logging.getLogger("darknet_py").handlers = [_Remarks()]
    logging.getLogger("darknet_py").setLevel(logging.NOTSET)
    for text in click.get_current_context().meta["remarks"]:
        remark(text)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
