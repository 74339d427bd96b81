"""A network under Ctrl-C, threads, forks and pickling. Each script has a process of its own."""

import pickle
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from darknet_py import Network
from darknet_py.support.workers import Workers, fork_safe_lock, holding

START = """
import os, signal, threading, time
import numpy as np
from darknet_py import Network
net = Network.load("cfg/fashion-detector.cfg", device="cpu")
x, other = np.random.default_rng(0).random((2, 4, net.channels, 96, 96), np.float32)
image = np.zeros((50, 50, 3), np.uint8)
expected, boxes = net.forward(x), net.detect(image, 0.001)
def is_right():
    same = all(np.array_equal(y, expected[layer]) for layer, y in net.forward(x).items())
    return same and net.detect([image] * 3, 0.001) == [boxes] * 3
"""
SCRIPTS = {
    "ctrl-c": """
signal.signal(signal.SIGALRM, signal.default_int_handler)
right = True
for turn in range(150):
    try:
        signal.setitimer(signal.ITIMER_REAL, 2e-4 + 3e-5 * turn)
        while True:
            net.forward(other)
    except KeyboardInterrupt:
        right &= is_right()
print(right)
""",
    "after the main thread": """
threading.Thread(target=lambda: (threading.main_thread().join(), print(is_right()))).start()
""",
    "fork": """
def busy():
    while True:
        net.forward(other)
threading.Thread(target=busy, daemon=True).start()
codes = []
for _ in range(10):
    time.sleep(0.003)
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(0 if is_right() else 1)
    codes.append(os.waitpid(child, 0)[1])
print(not any(codes), flush=True)
os._exit(0)
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_results_stay_right(name):
    if sys.platform == "win32" and name != "after the main thread":
        pytest.skip("Windows has no fork, and no timer that sends a signal")
    result = subprocess.run([sys.executable, "-c", START + SCRIPTS[name]], capture_output=True, text=True, timeout=200)
    assert result.stdout == "True\n", result.stderr


def test_a_pickle_needs_no_files(trained, here):
    trained("detector")
    network = Network.load("net.cfg", "final.weights", names="net.names", overrides={"width": 64})
    (here / "net.cfg").unlink(), (here / "final.weights").unlink()
    copy, found = pickle.loads(pickle.dumps(network)), network.detect("pictures/shot1.png")
    assert copy.detect("pictures/shot1.png") == found and found[0].name == "green" and copy.size == (64, 32)
    assert np.array_equal(pickle.loads(pickle.dumps(found))[0].box, found[0].box)


def finishes(function):
    (thread := threading.Thread(target=function, daemon=True)).start()
    return lambda: (thread.join(20), not thread.is_alive())[1]


def test_nobody_waits_for_ever_on_workers_that_are_closed_at_exit():
    pool, began, may_end = Workers(1), threading.Event(), threading.Event()
    job = pool.submit(lambda: (began.set(), may_end.wait()))
    began.wait()
    waiters = [finishes(job.wait), finishes(pool.close)]
    time.sleep(0.2)  # until both wait
    may_end.set()
    assert all(ended() for ended in waiters)
    time.sleep(0.2)  # until its thread has gone
    assert finishes(pool.submit(int).wait)()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no timer that sends a signal")
def test_an_interrupt_never_leaves_a_lock_held():
    lock, earlier = fork_safe_lock(), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    assert holding(lock, lock.locked)
            except KeyboardInterrupt:
                assert not lock.locked()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
