QUIET = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # Python warns of a fork with threads.


def test_an_inherited_handle_raises_at_once_and_the_child_has_services_of_its_own(run, kind):
    program = """
        import asyncio
        leave = threading.Event()
        with counter("test:0", "parent") as handle:
            occupy(handle, lambda _: leave.wait())
            if os.fork() == 0:
                for use in (
                    *(handle.submit, handle.spawn, handle.submit_blocking, handle.exclusive),
                    handle.on_fault,
                    lambda fn: asyncio.run(handle.run(fn)),
                    lambda _: handle.flush_queue(),
                    lambda _: handle.stats(),
                    lambda _: handle.close(),
                ):
                    try:
                        say("accepted", use(str))
                    except ga.ClosedError as error:
                        assert "forked" in str(error)
                counter("test:0", "child").submit(Counter.add)
                sys.exit(4)
            say("status", os.waitstatus_to_exitcode(os.wait()[1]))
            leave.set()
            handle.submit(Counter.add)
    """
    assert run(program, kind, env=QUIET) == ["child 1", "status 4", "parent 1"]


def test_an_inherited_call_raises_at_once_and_runs_only_in_the_parent(run):
    program = """
        import asyncio
        handle, leave = counter(), threading.Event()
        failed = handle.spawn(lambda _: 1 / 0)
        occupy(handle, lambda _: leave.wait())
        call = handle.spawn(Counter.add)
        async def wait():
            return await call
        if os.fork() == 0:
            leave.set()
            for use in call.result, lambda: asyncio.run(wait()):
                try:
                    use()
                except ga.ClosedError as error:
                    say("forked" in str(error), call.done(), call.cancel())
            sys.exit()
        os.wait()
        leave.set()
        say(call.result(), type(failed.exception()).__name__)
    """
    expected = ["True True False"] * 2 + ["1 ZeroDivisionError", "closed 1"]
    assert run(program, "channel", env=QUIET) == expected


def test_a_call_that_forks_and_returns_does_not_run_the_queue_twice(run):
    program = """
        handle, leave = counter(), threading.Event()
        occupy(handle, lambda _: leave.wait())
        handle.submit(lambda _: os.fork() and os.wait())
        handle.submit(lambda _: say("once"))
        leave.set()
        handle.flush_queue()
    """
    assert run(program, "channel", env=QUIET) == ["once", "closed 0"]


def test_forks_in_the_middle_of_heavy_use_all_work(run, kind):
    program = """
        handle, stop = counter(), threading.Event()
        handle.close_at_exit(False)
        def hammer():
            while not stop.is_set():
                ga.join_all([handle.spawn(Counter.add) for _ in range(10)]).result()
        threads = [threading.Thread(target=hammer) for _ in range(2)]
        for thread in threads:
            thread.start()
        for _ in range(8):
            if os.fork() == 0:
                with counter() as mine:
                    ga.join_all([mine.spawn(Counter.add)]).result()
                os._exit(0)
            assert os.wait()[1] == 0
        stop.set()
    """
    assert run(program, kind, env=QUIET) == ["closed 1"] * 8
