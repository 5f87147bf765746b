import gzip
import io
import tracemalloc
import zipfile

import jax
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from jsparse import CSRPattern, csr_from_scipy, load_csr, save_csr

BANNER = "%%MatrixMarket matrix coordinate real general\n"
MTX = BANNER + "2 3 3\n2 3 -1.5e1\n1 2 .5\n2 1 0\n"
SMTX = "2, 3, 3\n0 1 3\n1 0 2\n"


def load(tmp_path, content, name="weights.mtx"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    pattern, values = load_csr(tmp_path / name)
    return pattern.to_scipy(values)


SAVED_AS = {
    "clean": lambda text: text,
    "upper case": str.upper,
    "lower case": str.lower,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "no final newline": str.rstrip,
    "blanks": lambda text: "\n " + text.replace(" ", " \t ").replace("\n", " \n\n  "),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "comments": lambda text: "% first\n" + text.replace("\n", "\n% 1 1 1\n"),
    "comments after numbers": lambda text: text.replace("3\n", "3 % note\n"),
    "latin-1 comment": lambda text: text.replace("\n", "\n% caf\xe9\n", 1).encode("latin-1"),
    "one percent sign": lambda text: text.replace("%%", "%"),
    "plus signs and fortran exponents": lambda text: text.replace("e1", "D+01").replace(" .5", " +.5"),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(("text", "name", "values"), [(MTX, "a.mtx", [0.5, 0, -15]), (SMTX, "a.smtx", [1, 1, 1])])
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, form, text, name, values):
    matrix = load(tmp_path, SAVED_AS[form](text), name)
    assert matrix.shape == (2, 3)
    assert (matrix.indptr.tolist(), matrix.indices.tolist(), matrix.data.tolist()) == ([0, 1, 3], [1, 0, 2], values)


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize(
    ("layout", "field"),
    [
        ("coordinate", "real"),
        ("coordinate", "integer"),
        ("coordinate", "pattern"),
        ("array", "real"),
        ("array", "integer"),
    ],
)
def test_every_kind_of_matrix_market_file_reads_as_in_scipy(tmp_path, layout, field, symmetry):
    rng = np.random.default_rng(0)
    dense = rng.integers(-9, 9, (6, 6)) * (rng.random((6, 6)) < 0.4)
    dense = {"general": dense[:4], "symmetric": dense + dense.T, "skew-symmetric": dense - dense.T}[symmetry]
    dense = dense / 4 if field == "real" else dense
    path = tmp_path / "a.mtx"
    scipy.io.mmwrite(
        path, dense if layout == "array" else scipy.sparse.coo_array(dense), field=field, symmetry=symmetry
    )
    assert path.read_text().startswith(f"%%MatrixMarket matrix {layout} {field} {symmetry}")
    pattern, values = load_csr(path)
    want = scipy.sparse.coo_array(scipy.io.mmread(path, spmatrix=False)).toarray()
    np.testing.assert_array_equal(pattern.to_scipy(values).toarray(), want)


def test_repeated_entries_are_summed_and_the_zeros_of_an_array_are_kept(tmp_path):
    assert load(tmp_path, BANNER + "1 1 2\n1 1 2\n1 1 3\n").data.tolist() == [5]
    assert load(tmp_path, BANNER.replace("coordinate", "array") + "1 2\n0\n7\n").data.tolist() == [0, 7]


def test_the_content_tells_the_format_when_the_name_does_not(tmp_path):
    assert load(tmp_path, MTX, "a.txt").sum() == -14.5
    assert load(tmp_path, SMTX, "a.txt").sum() == 3


@pytest.mark.parametrize("name", ["a.mtx", "a.MTX.gz", "a.npz", "a.npz.gz", "a.smtx", "new földer/a.smtx.gz"])
@pytest.mark.parametrize("density", [0, 0.3, 1])
def test_saving_and_loading_gives_the_same_bits(tmp_path, name, density):
    pattern = CSRPattern.random(jax.random.key(0), (7, 7), density)
    values = np.ones(pattern.nnz, np.float32)
    if "smtx" not in name:
        values[:] = np.random.default_rng(0).standard_normal(pattern.nnz) * np.logspace(-30, 30, pattern.nnz)
        values[::5] = 0
    save_csr(tmp_path / name, pattern, values)
    jax.tree.map(np.testing.assert_array_equal, load_csr(tmp_path / name), (pattern, values))
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")


def test_scipy_and_jsparse_read_each_other(tmp_path):
    matrix = scipy.sparse.random_array((400, 500), density=0.3, dtype=np.float32, rng=0)  # Several blocks of text.
    scipy.sparse.save_npz(tmp_path / "theirs.npz", matrix)
    for name in ("ours.npz", "ours.mtx"):
        save_csr(tmp_path / name, *load_csr(tmp_path / "theirs.npz"))
    pattern, values = load_csr(tmp_path / "ours.mtx")
    theirs = scipy.sparse.load_npz(tmp_path / "ours.npz"), scipy.io.mmread(tmp_path / "ours.mtx", spmatrix=False)
    for read in (*theirs, pattern.to_scipy(values)):
        np.testing.assert_array_equal(read.toarray().astype(np.float32), matrix.toarray())


def npz(**changes):
    arrays = {"format": "csr", "shape": [1, 2], "data": [1.0], "indices": [0], "indptr": [0, 1]} | changes
    np.savez(content := io.BytesIO(), **{name: array for name, array in arrays.items() if array is not None})
    return content.getvalue()


def npz_that_claims(count):
    content = io.BytesIO(npz(data=None))
    with zipfile.ZipFile(content, "a") as archive, archive.open("data.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (count,)})
    return content.getvalue()


REFUSED = [
    ("a.mtx", BANNER.replace("real general", "complex hermitian") + "1 1 1\n1 1 1 2\n", "complex"),
    ("a.mtx", MTX.replace(".5\n", "inf\n"), "row 0, column 1.*not finite"),
    ("a.mtx", MTX.replace(".5\n", "NaN\n"), "not finite"),
    ("a.mtx", MTX.replace(".5\n", "1e39\n"), "not finite in float32"),
    ("a.mtx", MTX.replace(".5\n", "0,5\n"), "line 4 is '1 2 0,5'.*a point for decimals"),
    ("a.mtx", MTX.replace(".5\n", ".5 2\n"), "line 4 is"),
    ("a.mtx", MTX.replace("1 2 .5", "1 4 .5"), "entry 2 has column 4, out of range"),
    ("a.mtx", MTX.replace("1 2 .5", "0 2 .5"), "entry 2 has row 0, out of range"),
    ("a.mtx", MTX.replace("2 1 0\n", ""), "promises 3 entries but holds 2"),
    ("a.mtx", MTX + "1 1 1\n", "more than the 3 entries"),
    ("a.mtx", MTX.removeprefix(BANNER), "no banner"),
    ("a.mtx", "", "no banner"),
    ("a.mtx", BANNER, "no size line"),
    ("a.mtx", BANNER + "2 3\n", "size line is '2 3'"),
    ("a.mtx", MTX.replace("general", "diagonal"), "'diagonal' where it needs one of: general"),
    ("a.mtx", MTX.replace("general", "symmetric"), "symmetric but 2 x 3"),
    ("a.mtx", BANNER.replace("general", "skew-symmetric") + "2 2 1\n1 1 4\n", "value on the diagonal"),
    ("a.mtx", BANNER.replace("general", "symmetric") + "2 2 2\n1 2 4\n2 1 4\n", "would count twice"),
    ("a.mtx", BANNER + "99999999999999999999 1 0\n", "outside the limit"),
    ("a.mtx", BANNER + "1" * 5000 + " 1 0\n", "size line is '1{60}'"),
    ("a.mtx", MTX.replace("1 2 .5", "1.000 2.000 .5"), "indices in plain digits"),
    ("a.mtx", BANNER + "9 9 99999999999\n", "beyond the limit"),
    ("a.mtx", BANNER + "16000000 16000000 1000000000\n1 1 1\n", "promises 1,000,000,000 entries but holds 1"),
    ("a.mtx", BANNER.replace("coordinate", "array") + "100000 100000\n", "beyond the limit"),
    ("a.mtx", gzip.compress(BANNER.encode() + b" " * 10**7), "a line is beyond the limit"),
    ("a.mtx.gz", gzip.compress(MTX.encode())[:-12], "cut off or damaged"),
    ("a.smtx", SMTX.replace("1 0 2", "1 0"), "must hold 3 column indices but holds 2"),
    ("a.smtx", SMTX.replace("1 0 2", "1 0 3"), "column 3 is out of range"),
    ("a.smtx", SMTX.replace("1 0 2", "1 0 2.5"), "must be whole numbers"),
    ("a.smtx", SMTX.replace("0 1 3", "0 4 3"), "offsets must rise"),
    ("a.smtx", SMTX + "1 1 1\n", "goes on after"),
    ("a.smtx", "1, 1, -1\n0 -1\n", "promises -1 entries"),
    ("a.smtx", "99999999999, 3, 0\n", "outside the limit"),
    ("a.smtx", "1, 3, 1000000000\n0 1000000000\n1\n", "but holds 1;"),
    ("a.npz", npz(data=[1j]), "complex"),
    ("a.npz", npz(indices=[2]), "out of range"),
    ("a.npz", npz(shape=[1, 10**12]), "outside the limit"),
    ("a.npz", npz(data=np.array([None])), "pickle"),
    ("a.npz", npz(shape=None), "no sparse matrix"),
    ("a.npz", npz()[:-30], "cut off or damaged"),
    ("a.npz", npz_that_claims(10**12), "beyond the limit"),
    ("a.npz", npz_that_claims(10**9), "promises 1,000,000,000 numbers but holds fewer"),
    ("a.tar", bytes(257) + b"ustar", "tar archive"),
    ("a.bin", b"\x80\x04hello", "not a Matrix Market"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED, ids=[cause for _, _, cause in REFUSED])
def test_a_bad_file_is_refused_with_its_name_and_the_cause_in_little_memory(tmp_path, name, content, cause):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
            load(tmp_path, content, name)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.mtx", "a.smtx", "a.mtx.gz", "a.smtx.gz", "a.npz"])
def test_every_cut_is_refused_but_one_in_the_last_number_of_a_plain_text(tmp_path, name):
    pattern, values = csr_from_scipy(scipy.sparse.coo_array(([1.5, 3.25e-5], ([0, 1], [3, 17])), shape=(2, 20)))
    save_csr(tmp_path / name, pattern, np.ones(2) if "smtx" in name else values)
    content = (tmp_path / name).read_bytes()
    for length in range(content.rindex(b" ") + 2 if name.endswith("mtx") else len(content)):
        with pytest.raises(ValueError, match=name):
            load(tmp_path, content[:length], name)


@pytest.mark.parametrize(("name", "content"), [("a.mtx", MTX.encode()), ("a.smtx", SMTX.encode()), ("a.npz", npz())])
def test_random_damage_gives_a_matrix_or_a_message_that_names_the_file(tmp_path, name, content):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(200):
        damaged = bytearray(content)
        for place in rng.integers(len(content), size=2):
            damaged[place] = rng.choice(list(b"0129-. \n%e\x00\xff"))
        try:
            load(tmp_path, bytes(damaged), name).check_format(full_check=True)
        except ValueError as error:
            assert name in str(error)
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("a.csv", 1, "must end in"), ("a.mtx", np.inf, "not finite"), ("a.smtx", 2, "no values")],
)
def test_saving_refuses_what_could_not_be_read_back(tmp_path, name, value, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        save_csr(tmp_path / name, CSRPattern.from_mask([[True]]), [value])
    assert not list(tmp_path.iterdir())


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"gone\.mtx does not exist"):
        load_csr(tmp_path / "gone.mtx")


def test_saving_with_the_arguments_swapped_names_the_pattern(tmp_path):
    with pytest.raises(ValueError, match="pattern must be a CSRPattern, not ndarray"):
        save_csr(tmp_path / "w.mtx", np.ones(1), None)
