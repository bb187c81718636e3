from tpu_tune.display import Table


def test_cells_stay_text():
    table = Table("t", ["rule"], [["[bold]<b>\x1b[2J"]], ["<script>"])
    assert "[bold]<b>\\x1b[2J" in str(table)
    assert "&lt;b&gt;" in table.html()
    assert "<script>" not in table.html()
