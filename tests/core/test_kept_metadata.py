from status_saver._format.marks import kept_metadata, metadata_after

STORED = {"source": "loop", "answered_by": "ann", "tenant": "acme", "team": "a", "user": 1, "x": 1}


def test_the_callers_keys_win_and_none_removes_a_key():
    config = {"configurable": {"thread_id": "t", "user": 2}, "metadata": {"team": "b", "x": None}}
    assert kept_metadata(STORED, config) == {"tenant": "acme"}
    assert metadata_after(STORED, config) == {"tenant": "acme", "team": "b", "user": 2}


def test_what_describes_one_run_is_no_change():
    config = {"configurable": {"thread_id": "t"}, "metadata": {"answered_by": "bo", "run_id": "7"}}
    assert metadata_after(STORED, config) == {"tenant": "acme", "team": "a", "user": 1, "x": 1}
