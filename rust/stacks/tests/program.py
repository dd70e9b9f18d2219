"""The checks that pythons.rs runs in each Python. It needs no package."""

import ctypes
import gc
import itertools
import sys
import threading
import time
import traceback

LIBRARY = sys.argv[1]
lock, is_over = threading.Lock(), False
# One call of a `PyDLL` keeps the GIL throughout.
holding, releasing = ctypes.PyDLL(LIBRARY), ctypes.CDLL(LIBRARY)
holding.attach.restype = ctypes.c_bool
holding.read_stacks.restype = releasing.read_stacks.restype = ctypes.c_char_p
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


def parse(text):
    return [line.split("|") for line in text.decode().splitlines()]


def attach(depth):
    return attach(depth - 1) if depth else holding.attach()


def block():
    with lock:
        pass


def générateur():
    yield block()


class Blocked:
    def __init__(self, wait):
        sorted([1], key=lambda _: wait and next(générateur()))


def specialized():
    for count in range(100):
        Blocked(count == 99)


def far_down(file):
    """A line table with long steps in both directions, in a file whose name is not ASCII."""
    source = "x = 1\n" * 300 + "id(" + "\n" * 5000 + "block())"
    exec(compile(source, file, "exec"), {"block": block})


def compare():
    lock.acquire()
    files = ["/café.py", "/训练.py", "/🚀.py"]
    for target, *args in [(specialized,), *((far_down, file) for file in files)]:
        threading.Thread(target=target, args=args, daemon=True).start()

    def stacks():
        return [traceback.extract_stack(it)[::-1] for it in sys._current_frames().values()]

    while sum(stack[0].name == "block" for stack in stacks()) < 4:
        time.sleep(0.01)
    time.sleep(0.2)
    (main, *others), line = parse(holding.read_stacks()), sys._getframe().f_lineno
    assert main[:3] == ["true", str(HAS_GIL).lower(), f"{__file__}:{line} in compare"], main
    known = [
        ["false", "false", *(f"{it.filename}:{it.lineno} in {it.name}" for it in stack)]
        for stack in stacks()
        if stack[0].name == "block"
    ]
    # Without a GIL, other threads run copies of the bytecode, and their lines are not found.
    assert sorted(others) == (sorted(known) if HAS_GIL else []), (others, known)


def churn():
    """Frees threads, frames and code as fast as it can."""
    for count in itertools.takewhile(lambda _: not is_over, itertools.count()):
        scope = {}
        exec(compile("def f(n): return n and f(n - 1)", f"/made/{count}.py", "exec"), scope)
        thread = threading.Thread(target=scope["f"], args=[count % 900])
        thread.start()
        thread.join()
        scope.clear()
        gc.collect(0)


def race():
    global is_over
    thread = threading.Thread(target=churn, daemon=True)
    thread.start()
    sys.setswitchinterval(1e-4)
    for _ in range(500):
        main, *others = parse(releasing.read_stacks())
        assert main[0] == "true" and main[2].endswith(" in race"), main
        files = {frame.rpartition(":")[0] for thread in others for frame in thread[2:]}
        assert all(file.endswith(".py") for file in files), files
    is_over = True
    thread.join()


assert attach(2), "the interpreter's layout was not found"
globals()[sys.argv[2]]()
