"""Threads, workers, fork, Ctrl-C and exit, in the middle of training."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from small_training import WORDS, started, step
from support import NATIVE, run_python

pytestmark = pytest.mark.slow

PRELUDE = f"""
import _thread, ctypes, operator, random, signal, sys, threading, time
from functools import partial
sys.path.append({str(Path(__file__).parents[1])!r})
import torch, anygpu
from small_training import WORDS, started, step, train
"""


def test_threads_train_as_one_does_alone():
    def finish(run):
        return [step(*run, tokens[:, :length]).item() for length in (12, 9, 12, 7, 9)]

    def runs():
        torch.manual_seed(0)
        return [started(NATIVE) for _ in range(4)]

    tokens, interval = torch.randint(WORDS, (4, 12)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(finish, runs()))
    finally:
        sys.setswitchinterval(interval)
    assert together == list(map(finish, runs()))


@pytest.mark.skipif(sys.platform == "win32", reason="no signal can be sent to another process")
@pytest.mark.parametrize("count", [500, pytest.param(5000, marks=pytest.mark.exhaustive)])
def test_every_ctrl_c_is_raised_and_training_can_be_saved_and_resumed(count):
    command = [sys.executable, str(Path(__file__).with_name("interrupted.py")), str(count)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (process.returncode, process.stdout.strip()) == (0, str({"KeyboardInterrupt": count})), process.stderr
    assert "Exception ignored" not in process.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="its event loops take no signal handlers")
def test_handlers_behave_as_ever_when_another_thread_imports_anygpu():
    script = """
        import _thread, asyncio, importlib, operator, signal, threading
        from functools import partial
        from signal import getsignal

        signal.signal(signal.SIGINT, signal.default_int_handler)
        importer = threading.Thread(target=importlib.import_module, args=["anygpu"])
        importer.start()
        importer.join()
        import torch

        weight = torch.ones(2, 2).to("anygpu").requires_grad_()

        def during_cpp(*numbers):
            list(map(operator.call, [*(partial(_thread.interrupt_main, each) for each in numbers), weight.t]))

        def once(number, frame):
            assert signal.signal(number, signal.SIG_DFL) is once
            heard.append(weight.t().tolist())

        heard = []
        signal.signal(signal.SIGHUP, once)
        assert (getsignal(signal.SIGINT), getsignal(signal.SIGHUP)) == (signal.default_int_handler, once)
        try:
            during_cpp(signal.SIGHUP, signal.SIGINT)
            weight.tolist()
        except KeyboardInterrupt:
            heard.append("Ctrl-C")

        async def serve():
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.append, "loop")
            during_cpp(signal.SIGUSR1)
            await asyncio.sleep(0.01)

        asyncio.run(serve())
        print(sorted(map(str, heard)))
    """
    process = run_python(script)
    assert process.stdout.strip() == str(["Ctrl-C", "[[1.0, 1.0], [1.0, 1.0]]", "loop"]), process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's timers and fork")
def test_ctrl_c_workers_and_exit_in_one_life():
    script = """
expected = train("anygpu")
run, tokens, chance = started("anygpu"), torch.randint(WORDS, (4, 12)), random.Random(0)

# Signals that arrive while C++ code runs: no Python code lies between these two calls.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
caught = []
for number in (signal.SIGINT, signal.SIGTERM):
    try:
        list(map(operator.call, [partial(_thread.interrupt_main, number), run[0].head.weight.t]))
    except BaseException as error:
        caught.append(repr(error))
assert caught == ["KeyboardInterrupt()", "SystemExit(7)"]
signal.signal(signal.SIGTERM, signal.SIG_DFL)

# And at random places in Python code.
step(*run, tokens)
sys.setswitchinterval(1e-5)
interrupt = partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, ctypes.c_ulong(threading.get_ident()))

def strike():
    while not is_armed:
        time.sleep(1e-4)
    time.sleep(chance.uniform(0, 5e-3))
    interrupt(ctypes.py_object(KeyboardInterrupt))
    struck.append(True)

for _ in range(100):
    is_armed, struck, striker = False, [], threading.Thread(target=strike)
    striker.start()
    try:
        is_armed = True
        # Python drops an interruption that strikes in a finaliser.
        while not struck:
            step(*run, tokens).item()
        striker.join()
    except KeyboardInterrupt:
        striker.join()
        # It may have struck before PyTorch restored this.
        torch.set_grad_enabled(True)
assert all(map(torch.equal, train("anygpu"), expected))

forked = {"multiprocessing_context": "fork", "timeout": 200}
for batch in torch.utils.data.DataLoader([tokens] * 4, None, num_workers=2, pin_memory=True, **forked):
    step(*run, batch)
try:
    list(torch.utils.data.DataLoader([tokens], num_workers=1, collate_fn=lambda x: x[0].to("anygpu"), **forked))
except RuntimeError as error:
    print(error)

for _ in range(20):
    step(*run, tokens)
sys.exit(3)
"""
    process = run_python(PRELUDE + script, ANYGPU_STRICT="1")
    assert process.returncode == 3, process.stderr
    assert "keep DataLoader workers on the CPU" in process.stdout
