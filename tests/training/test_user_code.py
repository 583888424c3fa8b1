"""Whatever a user's function does, the call fails or returns, and the process carries on."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from fp8lora.commands.functions import ToolOptions
from fp8lora.user_code.runner import Exited, Job, Overdue, Reminder, Runner

on_either_thread = pytest.mark.parametrize("has_thread", [False, True])


async def exit_later():
    await asyncio.sleep(0)
    sys.exit(0)


async def exit_in_a_task():
    await asyncio.gather(exit_later(), asyncio.sleep(0))


async def exit_in_an_executor():
    await asyncio.to_thread(sys.exit)


async def cancel_itself():
    asyncio.current_task().cancel()
    await asyncio.Event().wait()


async def seven():
    return 7


@on_either_thread
@pytest.mark.parametrize(
    "call", [sys.exit, exit_later, exit_in_a_task, exit_in_an_executor, cancel_itself]
)
def test_an_exit_fails_only_its_own_call(call, has_thread):
    runner = Runner(has_thread=has_thread)
    with pytest.raises(Exited, match="it ended with"):
        runner.start("it", call, timeout=30).wait()
    assert runner.start("next", seven, timeout=30).wait() == 7


def test_the_exit_of_a_signals_handler_is_not_the_calls():
    previous = signal.signal(signal.SIGUSR1, lambda *unused: sys.exit(3))
    try:
        with pytest.raises(SystemExit, match="3"):
            Runner().start("it", lambda: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_file_that_exits_as_it_is_imported_is_an_error(tmp_path):
    (tmp_path / "script.py").write_text("import sys; sys.exit(0)")
    with pytest.raises(ValueError, match=r"importing .*script.py ended with SystemExit\(0\)"):
        ToolOptions(tools=[f"{tmp_path}/script.py:tool"]).load()


def test_a_users_file_is_the_module_that_others_import(tmp_path, monkeypatch):
    """Unless its name is taken. A pool of spawned processes finds its functions by that name."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("own_tools", "json"):
        (tmp_path / f"{name}.py").write_text("def tool(): return 7")
    own, other = ToolOptions(
        tools=[f"{tmp_path}/{name}.py:tool" for name in ("own_tools", "json")]
    ).load()["tools"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(own).result() == other() == 7
    assert own is sys.modules.pop("own_tools").tool and hasattr(sys.modules["json"], "loads")


@on_either_thread
def test_the_folder_is_put_back_once_no_call_needs_it(tmp_path, monkeypatch, has_thread):
    monkeypatch.chdir(tmp_path)
    Path("sandbox").mkdir()
    has_moved, may_end = threading.Event(), threading.Event()

    def move():
        os.chdir("sandbox")
        has_moved.set()
        may_end.wait(30)
        return Path.cwd().name

    slow = Runner(has_thread=True).start("slow", move)
    has_moved.wait(30)
    Runner(has_thread=has_thread).start("quick", seven).wait()
    may_end.set()
    assert slow.wait() == "sandbox" and Path.cwd() == tmp_path

    def move_and_remove():
        os.chdir("sandbox")
        (tmp_path / "sandbox").rmdir()
        sys.exit()

    assert Runner(has_thread=has_thread).start("it", move_and_remove).exception()
    assert Path.cwd() == tmp_path


@on_either_thread
def test_a_call_that_swallows_its_timeout_still_has_no_result(clock, has_thread):
    def stubborn():
        try:
            clock.hang(2)
        except BaseException:
            return "mine"

    runner = Runner(has_thread=has_thread)
    with pytest.raises(Overdue):
        runner.start("it", stubborn, timeout=1).wait()
    assert runner.start("next", lambda: 7, timeout=1).wait() == 7


def test_a_late_call_that_still_returns_a_coroutine_puts_the_folder_back(
    clock, tmp_path, monkeypatch
):
    def stubborn():
        os.chdir("/")
        with suppress(BaseException):
            clock.hang(2)
        return seven()

    monkeypatch.chdir(tmp_path)
    with pytest.raises(Overdue):
        Runner().start("it", stubborn, timeout=1).wait()
    assert Path.cwd() == tmp_path


def test_a_call_that_is_late_before_it_begins_is_not_left_to_hang(clock, monkeypatch):
    def stall(job, start_clock=Job.start_clock):
        start_clock(job)
        clock.spend(2)
        clock.wait_until(job.done)

    def hang():
        with suppress(Exception):
            clock.hang(0)
        outlasted.append(True)

    outlasted = []
    monkeypatch.setattr(Job, "start_clock", stall)
    with pytest.raises(Overdue):
        Runner().start("it", hang, timeout=1).wait()
    assert not outlasted


def test_a_coroutine_that_blocks_its_loop_holds_no_later_one_up(clock):
    returned = []

    async def block():
        returned.append(clock.hang(2))

    with pytest.raises(Overdue):
        Runner().start("it", block, timeout=1).wait()
    assert Runner().start("next", seven, timeout=1).wait() == 7 and not returned


def test_coroutines_do_not_queue_for_threads():
    async def meet():
        barrier = threading.Barrier(40, timeout=30)  # asyncio's own limit is 32 at most.
        return await asyncio.gather(*(asyncio.to_thread(barrier.wait) for _ in range(40)))

    assert sorted(Runner().start("it", meet).wait()) == list(range(40))


def test_a_call_that_is_answered_just_as_the_watchdog_looks_is_not_late(clock):
    job = Job("it", 1, None)
    job.start_clock()
    clock.spend(2)
    job.is_excused = lambda: bool(job.start_clock())  # Its excuse ends, and its time starts anew.
    job.check(clock.now)
    assert not job.done()


def test_a_slow_call_is_named_once(clock, caplog):
    def dawdle():
        clock.spend(2)
        clock.wait_until(lambda: "It has been" in caplog.text)

    runner = Runner(reminder=Reminder("Wait", seconds=1))
    for _ in range(2):
        runner.start("It", dawdle).wait()
    assert caplog.messages == ["It has been running for 1 s. Wait."]


LEAVES_WORK = """
import asyncio, atexit, sys, threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from fp8lora.user_code import shutdown
from fp8lora.user_code.runner import Runner

async def in_executor(executor):
    await asyncio.get_running_loop().run_in_executor(executor, time.sleep, 600)

shutdown._GRACE_SECONDS = 0.2
for call in (
    lambda: in_executor(ProcessPoolExecutor(1)),
    lambda: in_executor(None),
    lambda: ThreadPoolExecutor().submit(time.sleep, 600).result(),
):
    assert Runner().start("it", call, timeout=0.5).exception()
assert Runner(has_thread=True).start("it", threading.Event().wait, timeout=0.1).exception()
threading.Timer(1, print, ["thread"]).start()
atexit.register(lambda: time.sleep(0.5) or print("handler"))
sys.exit(3)
"""


def test_the_process_ends_whatever_timed_out_calls_left_running():
    command = [sys.executable, "-c", LEAVES_WORK]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (ended.returncode, ended.stdout.split()) == (3, ["thread", "handler"]), ended.stderr
