"""Running a notebook's cell again defines its classes again."""

CELL = """
        def run_cell():
            exec("class Model(Counter): pass", globals())
            return Model
"""


def test_a_service_closes_once_its_class_is_redefined_and_its_last_handle_goes(run, kind):
    program = f"""{CELL}
        old = counter(label="old", service=run_cell())
        view, closed = old.options(timeout=60), old._target.closed
        del old
        new = counter(label="new", service=run_cell())
        say("view", view.submit_blocking(Counter.add))
        del view
        closed.result()
        say("exiting")
    """
    assert run(program, kind) == ["view 1", "old 1", "exiting", "new 0"]


def test_a_service_with_no_handle_stays_while_its_class_does(run, kind):
    program = f"""{CELL}
        counter(label="kept", service=run_cell()).submit_blocking(Counter.add)
        counter(label="other")
        say(counter(label="kept", service=Model).submit_blocking(Counter.add))
    """
    assert run(program, kind) == ["2", "other 0", "kept 2"]
