from common.core.ranks import progress


def test_a_long_loop_reports_and_a_short_one_does_not(monkeypatch, capsys):
    assert list(progress(range(3), "quick")) == [0, 1, 2] and not capsys.readouterr().out
    monkeypatch.setattr("common.core.ranks.SECONDS_A_LINE", 0)
    assert list(progress(iter("ab"), "slow", total=2)) == ["a", "b"]
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [["slow", "1/2"], ["slow", "2/2"]]
