import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudeck.errors import GpudeckError
from gpudeck_cli.sweepfile import read_command_lines, read_sweep_file

CLEAN = "model,lr\ncafé,0.1\nvit,1e-3\n"
COLUMNS = {"model": ["café", "vit"], "lr": ["0.1", "1e-3"]}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "runs.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_sweep_file(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_encodings_and_line_ends(read, encoding, line_end):
    # Python writes a byte-order mark only where the encoding's name leaves the order open.
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    assert read((mark + CLEAN.replace("\n", line_end)).encode(encoding)) == COLUMNS
    assert read_command_lines(f"{mark}echo é{line_end}ls".encode(encoding)) == ["echo é", "ls"]


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "Runs\n" + CLEAN,
        "Runs for March,\n,\n" + CLEAN,
        "# March\nExported:,2026-03-01\n\n" + CLEAN,
        "\nmodel,lr\n\ncafé,0.1\n,\n \nvit,1e-3\n\n",
        ' model , lr\n "café" ,\xa00.1\nvit , 1e-3 ',
        "model,lr,\ncafé,0.1,\nvit,1e-3,\n",
        ",model,lr\n0,café,0.1\n1,vit,1e-3\n",
        "model,lr\ncafé,0.1\nmodel,lr\nvit,1e-3\n",
        "```csv\nmodel,lr\n---,---\ncafé,0.1\nvit,1e-3\n```\n",
        "sep=,\n" + CLEAN,
    ],
)
def test_layouts(read, text, separator):
    assert read(text.replace(",", separator)) == COLUMNS


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Runs, March\nmodel;lr\nvit;0.1\n", {"model": ["vit"], "lr": ["0.1"]}),
        ("Runs, second try\n\nmodel,lr\nvit,0.1\n", {"model": ["vit"], "lr": ["0.1"]}),
        ("My runs\nlr\n0.1\n0.2\n", {"lr": ["0.1", "0.2"]}),
        ("batch\nauto\n32\n64\n", {"batch": ["auto", "32", "64"]}),
        ("the net,lr\nvit,auto\nvit,1\n", {"the net": ["vit", "vit"], "lr": ["auto", "1"]}),
        ("net,lr\n\nvit,auto\nvit,1\n", {"net": ["vit", "vit"], "lr": ["auto", "1"]}),
        ('a,b\n"1,2",x;y\n007,\n', {"a": ["1,2", "007"], "b": ["x;y", ""]}),
        ("cards;lr\n0,1;0.5\n", {"cards": ["0,1"], "lr": ["0.5"]}),
        ("step\na;b\nc|d\n", {"step": ["a;b", "c|d"]}),
    ],
)
def test_values_stay_as_typed(read, text, columns):
    assert read(text) == columns


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "line 1: the file is empty"),
        ("a,b\n", "line 1: there is no row"),
        ("0.1,1\n0.2,2\n", "line 1: '0.1' is not a column name"),
        ("{a},{b}\nx,y\nz,w\n", "line 1: '{a}' is not a column name"),
        ("a,a\n1,2\n", "line 1: two columns are named 'a'"),
        ("a,b\n1,2\n\n3,4,5\n", "line 4: '5' is in a column that has no name"),
        ("a,b\n1,2\n3\n", "line 3: the row ends before column 'b'"),
        ('a,b\n1,"2\n3,4\n', "line 2: a quoted cell"),
        ("lr;seed\n0,1;1\n", "line 2: '0,1' may be a number or a list"),
        ("lr;steps\n0,1;3.000\n", "line 2: '0,1' .* decimal comma"),
        ("lr;wd\n0,001;0.5\n", "line 2: '0,001' .* decimal comma"),
        ("a;b\n1.234,5;1\n", "line 2: .* write 1234.5 "),
        ("lr\n0,1\n0,2\n", "line 2: '1' is in a column that has no name"),
        ("a;b\n1\xa0024;1\n", "line 2: .* has a thousands separator"),
        ("a,b\n1,2\nTotal,2\n", "line 3: 'Total' looks like a note"),
        (CLEAN.encode("cp1252"), "line 2: the text is not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16-be"), "line 1: .* save it as UTF-8"),
        (CLEAN.encode("utf-32"), "line 1: .* save it as UTF-8"),
        (b"PK\x03\x04", "is a workbook"),
    ],
)
def test_a_bad_file_is_told_by_line_and_cause(read, content, cause):
    with pytest.raises(GpudeckError, match=cause):
        read(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(GpudeckError, match="No such file"):
        read_sweep_file(tmp_path / "none.csv")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(text=st.text('ab1,;\t"\n \0', max_size=30))
def test_any_text_gives_even_columns_or_a_sentence(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(text)
    try:
        lengths = {len(values) for values in read_sweep_file(path).values()}
    except GpudeckError as error:
        assert "line" in str(error)
    else:
        assert len(lengths) == 1 and 0 not in lengths


def test_command_lines():
    data = b"# runs\n  a --x 'b  c' # d\n\nlong \\\n  line\necho \\\\\nlast"
    assert read_command_lines(data) == ["a --x 'b  c' # d", "long   line", "echo \\\\", "last"]


def test_no_command_lines():
    with pytest.raises(GpudeckError, match="no command"):
        read_command_lines(b"\n# none\n")
