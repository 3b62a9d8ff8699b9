import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdrl.datasets.cells import CellReader
from tdrl.datasets.rows import as_steps
from tdrl.datasets.tables import read_csv, write_csv
from tdrl.errors import TdrlError

CLEAN = "t,x,v,u,r,done\n0,0.5,-1.25,1,0.25,0\n1,1.5,2,-1,0.5,0\n2,2.5,3e-2,0.5,1,1\n"
COLUMNS = {"observations": ["x", "v"], "actions": ["u"], "rewards": ["r"], "terminals": ["done"]}


def read(tmp_path, content, columns=COLUMNS, **options):
    path = tmp_path / "log.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with read_csv(path, columns, **options) as log:
        (rows,) = log.checked()
    return rows


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("t,", "t (\N{MICRO SIGN}s),").encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Rig 7, x axis\n\n" + CLEAN + ",,,,,\n\n# stopped\n",
        "# " + CLEAN.replace(",", "   "),
        CLEAN.replace(",", " , ").upper(),
        CLEAN.replace("\n", ",\n"),
        '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
        CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"),
        CLEAN.replace("-1", "\N{MINUS SIGN}1"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    rows = read(tmp_path, content)
    np.testing.assert_allclose(rows["observations"], [[0.5, -1.25], [1.5, 2], [2.5, 0.03]])
    assert rows["actions"].tolist() == [[1], [-1], [0.5]]
    assert rows["rewards"].tolist() == [0.25, 0.5, 1]
    assert rows["terminals"].tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1.5", "NaN"), "line 3 .* 'x' is nan"),
        (CLEAN.replace("1.5", "1e39"), "line 3 .* no finite float32"),
        (CLEAN.replace("1.5", ""), "line 3 .* needs a value"),
        (CLEAN.replace("1.5", "1.5 m"), "line 3 .* '1.5 m'.* without units"),
        (CLEAN.replace("1.5", "1,5"), "Line 3 .* ragged: it has 7 cells"),
        (CLEAN[:-5], "Line 4 .* ragged: it has 4 cells"),
        (CLEAN + "Total,4.5,1,0.5,1.75,1\n", "Line 5 .* summary"),
        (CLEAN.replace("\n1,", "\n#N/A,"), "Line 3 .* starts with '#N/A'"),
        ("\n", "is empty"),
        (CLEAN + CLEAN, "Line 5 .* repeats the titles"),
        (CLEAN.replace("t,", "x,"), "'x' is the title of two columns"),
        (CLEAN.partition("\n")[2], "no column 'x'.* row of titles"),
        (CLEAN.replace("\n1,", '\n"1,'), "after line 2.* quotes"),
        (CLEAN.replace("\n1,", '\n"1"2,'), "quotes"),
        (CLEAN.replace("1,1\n", "1,2\n"), "line 4 .* 'done' is 2.0, and must be 0 or 1"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(TdrlError, match=message):
        read(tmp_path, content)


def test_decimal_commas_are_read_only_on_request(tmp_path):
    content = CLEAN.replace(",", ";").replace(".", ",")
    with pytest.raises(TdrlError, match=r"line 2 .* '0,5'.* --decimal-comma"):
        read(tmp_path, content)
    assert read(tmp_path, content, decimal_comma=True)["rewards"].tolist() == [0.25, 0.5, 1]
    with pytest.raises(TdrlError, match="has no point"):
        read(tmp_path, content.replace("1,5", "1.500"), decimal_comma=True)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n1,", "\n# paused\n,,,,,\n1,"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", ";").replace(".", ","),
        '"' + CLEAN.replace(",", '","').replace(".", ",").replace("\n", '"\n"')[:-1],
        CLEAN.replace(",0\n", ",False\n").replace("\n1,", "\nday 1,"),
    ],
)
def test_the_usual_dialects_are_not_read_cell_by_cell(tmp_path, monkeypatch, content):
    monkeypatch.delattr(CellReader, "_cell_by_cell")
    rows = read(tmp_path, content, COLUMNS | {"episode": ["t"]}, decimal_comma="." not in content)
    assert rows["rewards"].tolist() == [0.25, 0.5, 1] and rows["episode"][2] == "2"


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", "\n", "# a note\n", ",,,,,\n"]),
            st.sampled_from(["a", " a ", '"a"', ' "a"']),
            st.sampled_from(["", "x", '5" pipe', '"a, b"', '"two\nTotal"', '"a\n\n1,a,2,3,"']),
            st.sampled_from(["", ",", "\r"]),
        ),
        min_size=1,
        max_size=6,
    ),
    st.integers(1, 80),
)
def test_rows_and_their_lines_do_not_depend_on_the_chunks(tmp_path, monkeypatch, rows, chunk):
    monkeypatch.setattr("tdrl.datasets.cells._CHUNK_CHARACTERS", chunk)
    content, lines = "observations,episode,actions,rewards,note\n", []
    for number, (above, label, note, end) in enumerate(rows):
        content += f"{above}{number},{label},0,0,{note}{end}\n"
        lines.append(content.count("\n"))
    (tmp_path / "log.csv").write_bytes(content.encode())
    with read_csv(tmp_path / "log.csv", {}) as log:
        keys = ("place", "observations", "episode")
        found = [row for part in log.checked() for row in zip(*map(part.get, keys), strict=True)]
    assert found == [(line, [number], "a") for number, line in enumerate(lines)]


def test_every_kind_of_float_comes_back_exactly(tmp_path):
    bits = np.random.default_rng(0).integers(0, 0x7F800000, 6000, np.uint32)
    bits[:4] = 0, 1, 0x7F7FFFFF, 0x15AE43FD  # the least, the largest, and one that rounds twice
    values = np.stack([bits, bits | 1 << 31], 1).view(np.float32)
    rows = {"observations": values, "actions": bits[:, None] % 3, "rewards": values[:, 0]}
    write_csv(tmp_path / "a.csv", iter([rows | {"infos/x": np.full(6000, np.inf)}]), 6000, "{}")
    content = (tmp_path / "a.csv").read_text()
    assert content.splitlines()[1] == "0.0,-0.0,0,0.0,inf"
    assert read(tmp_path, content, {})["observations"].tobytes() == values.tobytes()


def test_numbered_columns_come_in_the_order_of_their_numbers(tmp_path):
    columns = {"observations": ["q*"], "actions": ["u"], "rewards": []}
    rows = read(tmp_path, "q10,u,q2,q1\n10,0,2,1\n", columns)
    assert rows["observations"].tolist() == [[1, 2, 10]]


def test_a_wide_file_is_read_by_a_pattern_or_by_all_its_titles(tmp_path):
    titles = [f"x{i}" for i in range(40_000)]
    content = ",".join([*titles, "u\n"]) + (",".join(map(str, range(40_001))) + "\n") * 3
    for names in (["x*"], titles):
        rows = read(tmp_path, content, {"observations": names, "actions": ["u"], "rewards": []})
        assert (rows["observations"] == np.arange(40_000)).all()


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 4), st.sampled_from("tcl")), min_size=1, max_size=6),
    st.integers(1, 5),
)
def test_rows_pair_up_within_their_episodes_however_they_are_cut(episodes, chunk):
    """An episode ends by a terminal, a cut-off, or only a new label."""
    table, expected = [], []
    for label, (length, end) in enumerate(episodes):
        first, last = len(table), len(table) + length - 1
        table += [
            (label, i == last and end == "t", i == last and end == "c")
            for i in range(first, last + 1)
        ]
        expected += [(i, i + 1, False, i + 1 == last and end != "t") for i in range(first, last)]
        expected += [(last, last, True, False)] * (end == "t")
    rows = dict(
        zip(
            ("episode", "terminals", "timeouts"),
            map(np.array, zip(*table, strict=True)),
            strict=True,
        )
    )
    rows["place"] = rows["observations"] = np.arange(len(table))
    chunks = [{k: v[i : i + chunk] for k, v in rows.items()} for i in range(0, len(table), chunk)]
    keys = ("observations", "next_observations", "terminals", "timeouts")
    steps = [step for part in as_steps(chunks) for step in zip(*map(part.get, keys), strict=True)]
    assert steps == expected
