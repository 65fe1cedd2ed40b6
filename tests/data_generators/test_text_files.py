import bz2
import gzip
import io
import lzma

import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from t2t import UserError
from t2t.data_generators import text_files
from t2t.data_generators.text_files import read_lines, read_parallel

LINES = ["Grüße", "", "a\u2028b\x85c\fd\x0be\x1cf\tg", "日本語 😀"]
TEXT = "\n".join(LINES) + "\n"
FORMS = {
    "clean": TEXT.encode(),
    "no final newline": TEXT[:-1].encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "cr and a last lf": (TEXT[:-1].replace("\n", "\r") + "\n").encode(),
    "mixed": TEXT.replace("\n", "\r\n", 2).encode(),
    "ctrl-z": (TEXT + "\x1a").encode(),
    "joined": b"".join((line + "\n").encode("utf-8-sig") for line in LINES),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(TEXT.encode("utf-16")),
    "bzip2": bz2.compress(TEXT.encode()),
    "zstd": zstd.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
}


@pytest.fixture
def write(tmp_path):
    def write(data, name="file.txt"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_lines(write, form):
    for name in "file.txt", "file.gz":
        assert list(read_lines(write(FORMS[form], name))) == LINES


class Trickle(io.RawIOBase):
    """A pipe whose writer sends its first line, and then a few bytes at a time."""

    def __init__(self, data, size):
        self.data, self.size = io.BytesIO(data), size

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[: self.size if self.data.tell() else 12])


@given(st.sampled_from(sorted(FORMS)), st.integers(1, 9))
def test_lines_do_not_depend_on_how_a_pipe_delivers_them(form, size):
    stream = io.BufferedReader(Trickle(FORMS[form], size))
    assert list(text_files.stream_lines(stream, "pipe", "utf-8", "--encoding")) == LINES


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_cr_inside_a_line_stays_there(write, ending):
    assert list(read_lines(write(f"a\rb{ending}c{ending}".encode()))) == ["a\rb", "c"]


@pytest.mark.parametrize(
    ("data", "count"), [(b"", 0), (b"\xef\xbb\xbf", 0), (b"\n", 1), (b"\n\n", 2)]
)
def test_nearly_empty_files(write, data, count):
    assert list(read_lines(write(data))) == [""] * count


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16-le", 1)])
def test_other_encodings_are_refused_by_line_until_named(write, encoding, line):
    path = write("a\nb\nGrüße\n".encode(encoding))
    with pytest.raises(UserError, match=rf"file.txt, line {line}: .* with My.encoding"):
        list(read_lines(path, encoding_option="My.encoding"))
    assert list(read_lines(path, encoding)) == ["a", "b", "Grüße"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(TEXT.encode())[:-9], "cut-off compressed file"),
        (b"PK\x03\x04\x14\0rest", "is a zip file"),
        (bytes(257) + b"ustar\0", "is a tar file"),
        (b"ok\n" + b"x" * (2**24 + 2**21), "line 2: longer than"),
        (b"PAR1\x15\x04\x15\xff\0", "is a Parquet file"),
        (b"ok\n\xc3", "line 2: this is not utf-8"),
    ],
    ids=["gzip", "zip", "tar", "long", "parquet", "cut character"],
)
def test_unreadable_files_name_the_cause(write, data, message):
    with pytest.raises(UserError, match=message):
        list(read_lines(write(data)))


def test_bad_paths_and_encodings(write, tmp_path):
    for path in tmp_path / "missing", tmp_path:
        with pytest.raises(UserError, match=f"Cannot read {path}"):
            list(read_lines(path))
    for encoding in "utf-9", "base64":
        with pytest.raises(UserError, match="unknown encoding"):
            list(read_lines(write(b"a"), encoding))


def test_parallel_files_must_agree_but_for_trailing_blank_lines(write):
    three = write(b"a\nb\nc\n", "three")
    with pytest.raises(UserError, match=r"three has 3, .*five has 5"):
        list(read_parallel((three, write(b"1\n2\n3\n\n5", "five"))))
    pairs = read_parallel((three, write(b"1\n2\n3\n\n \n", "padded")))
    assert list(pairs) == [("a", "1"), ("b", "2"), ("c", "3")]
