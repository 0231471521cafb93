import asyncio
import contextvars
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from recall_agent.client.sync import iterate_sync, run_sync


async def get_running_loop():
    await asyncio.sleep(0)
    return asyncio.get_running_loop()


def test_all_threads_share_one_event_loop():
    with ThreadPoolExecutor(8) as executor:
        loops = set(executor.map(lambda _: run_sync(get_running_loop()), range(32)))

    assert len(loops) == 1


async def test_a_call_works_inside_a_running_event_loop():
    assert run_sync(get_running_loop()) is not asyncio.get_running_loop()


def test_nested_calls_do_not_deadlock():
    async def count_down(depth):
        return depth and 1 + run_sync(count_down(depth - 1))

    assert run_sync(count_down(3)) == 3


def test_the_work_sees_the_callers_context_variables():
    request_id = contextvars.ContextVar("request_id")

    async def get_request_id():
        return request_id.get()

    request_id.set(7)

    assert run_sync(get_request_id()) == 7


@pytest.mark.parametrize("error_type", [ValueError, TimeoutError, SystemExit, KeyboardInterrupt])
def test_an_exception_reaches_the_caller_and_the_loop_survives(error_type):
    async def raise_error():
        raise error_type

    loop = run_sync(get_running_loop())
    with pytest.raises(error_type):
        run_sync(raise_error())

    assert run_sync(get_running_loop()) is loop


def test_ctrl_c_cancels_the_work_and_waits_for_its_cleanup():
    events = []

    async def wait_forever():
        try:
            await asyncio.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            events.append("cleaned up")

    with pytest.raises(KeyboardInterrupt):
        run_sync(wait_forever())

    assert events == ["cleaned up"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_process_gets_its_own_event_loop():
    parent_loop = run_sync(get_running_loop())
    if (pid := os.fork()) == 0:
        signal.alarm(30)
        os._exit(run_sync(get_running_loop()) is parent_loop)

    assert os.waitpid(pid, 0)[1] == 0


def test_iteration_is_lazy():
    produced = []

    async def produce_numbers():
        for number in range(3):
            produced.append(number)
            yield number

    numbers = iterate_sync(produce_numbers())

    assert (next(numbers), produced) == (0, [0])
    assert list(numbers) == [1, 2]
