"""Property tests of the readers: any content gives a result or a DarknetError. FUZZ_EXAMPLES=N makes them a fuzzer."""

import contextlib
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import RECORDED, arrays_of, engine_from_file, engine_from_text, network_of
from hypothesis import example, given
from hypothesis import strategies as st

from darknet_py import DarknetError
from darknet_py.datasets.source import open_source, read_listing
from darknet_py.datasets.survey import survey
from darknet_py.engine.core import Engine
from darknet_py.engine.learner import training_bytes
from darknet_py.formats.cfg import read_cfg
from darknet_py.formats.flo import read_flo
from darknet_py.formats.labels import read_boxes
from darknet_py.layers.model import Model
from darknet_py.layers.table import LAYERS
from darknet_py.tasks.detect.examples import BoxReader

CFGS = [path.read_text().splitlines() for path in sorted(RECORDED.glob("*/*/net.cfg"))]
KEYS = sorted({line.split("=")[0] for lines in CFGS for line in lines if "=" in line and line[0] != "#"})
VALUES = st.one_of(
    st.integers(-3, 9).map(str),
    st.sampled_from(
        ["", "1e9", "1e999", "-0.5", "0,5", "1,2", "-1,-2", ",", "nan", "٣", "2147483648", "mish", "1 # x", "~0"]
    ),
    st.text(max_size=5),
)
LINES = st.one_of(
    st.builds("{}={}".format, st.sampled_from(KEYS), VALUES),
    st.sampled_from(sorted(LAYERS)).map("[{}]".format),
    st.text(max_size=12),
)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
SMALL = "[net] width=3 height=2 channels=2 [convolutional] filters=3 size=2 batch_normalize=1 [connected] output=2"


@contextlib.contextmanager
def saved(content, may_fail=True):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(*[DarknetError] * may_fail):
        (path := Path(folder, "file")).write_bytes(content)
        yield path


def outputs_of(cpu, lines):
    """On a fixed input, or None for a network too large to try."""
    with saved("\n".join(lines).encode(errors="replace"), may_fail=False) as path:
        engine = Engine(Model(read_cfg(path)), cpu)
    s = engine.settings
    if max(engine.model.floats, *(max(layer.x.size, layer.y.size) for layer in engine.model.layers)) >= 1e6:
        return None
    engine.load(None)
    with contextlib.suppress(DarknetError):
        engine.model.check_trainable()
        assert training_bytes(engine, 2, s.height, s.width) > 0
    return network_of(engine).forward(np.random.default_rng(0).random((2, s.channels, s.height, s.width), np.float32))


def test_an_edited_cfg_is_refused_or_runs(cpu):
    ran, refused = [], []

    @given(data=st.data())
    def try_edits(data):
        lines = list(data.draw(st.sampled_from(CFGS)))
        for _ in range(data.draw(st.integers(1, 4))):
            at = data.draw(st.integers(0, len(lines) - 1))
            new_line = st.one_of(st.builds(f"{lines[at].split('=')[0]}=".__add__, VALUES), LINES)
            lines[at : at + data.draw(st.integers(0, 1))] = data.draw(st.lists(new_line, max_size=2))
        try:
            if outputs := outputs_of(cpu, lines):
                ran.append(lines)
                assert all(len(output) == 2 for output in outputs.values())
        except DarknetError as error:
            refused.append(lines)
            assert "file" in str(error)  # its name

    try_edits()
    assert min(len(ran), len(refused)) > (len(ran) + len(refused)) / 8


@given(data=st.data())
def test_a_harmless_edit_changes_nothing(cpu, data):
    clean = data.draw(st.sampled_from(CFGS))
    forms = ["  {}\t", "{} # note=1", "{}\r", "{}\n; remark", "{}\n\n", "{}\nno_such_key=7"]
    edited = [data.draw(st.sampled_from(forms)).format(line) if line and line[0] != "#" else line for line in clean]
    np.testing.assert_equal(outputs_of(cpu, edited), expected := outputs_of(cpu, clean))
    assert expected


@given(
    content=st.one_of(
        st.binary(max_size=60), st.builds(str.encode, st.text("01.,;e- \t\n#=[]net/\\'\"~", max_size=60), ENCODINGS)
    )
)
@pytest.mark.parametrize("reader", ["cfg", "data", "labels", "list", "flo"])
def test_any_bytes_give_a_result_or_a_clean_error(reader, content):
    with saved(content) as path:
        if reader == "labels":
            boxes = read_boxes(path, 2)
            assert boxes.shape[1] == 5 and set(boxes[:, 0]) <= {0, 1} and (np.abs(boxes) < 2).all()
        elif reader == "list":
            listing, faults = read_listing(path), []
            examples = survey(BoxReader(listing, 3, 2, ""), True, faults)
            assert faults and len(examples) <= len(listing.entries)
        else:
            assert {"cfg": read_cfg, "data": lambda p: open_source(p, False), "flo": read_flo}[reader](path) is not None


@given(
    st.lists(
        st.builds("{} = {}".format, st.sampled_from(["train", "names", "labels", "classes", "top", "backup"]), VALUES)
    )
)
@example(["backup = ~0"])
def test_any_values_in_a_data_file(lines):
    with saved("\n".join(lines).encode(errors="replace")) as path:
        source = open_source(path, True)
        assert (
            source.data.folder("backup", "backup")
            and source.integer("top", 1) >= 1
            and source.location("train").is_file()
        )


@given(
    boxes=st.lists(st.tuples(st.integers(0, 79), *[st.floats(0, 1, width=32)] * 4), max_size=300),
    form=st.sampled_from(["{:.8f}", "{:.8e}", "{!r}"]),
    point_and_gap=st.sampled_from([(".", " "), (".", "\t"), (".", ", "), (",", " "), (",", ";")]),
    ending=st.sampled_from(["\n", "\r\n", " \n\n"]),
    encoding=ENCODINGS,
)
def test_labels_survive_any_way_of_writing_them(boxes, form, point_and_gap, ending, encoding):
    point, gap = point_and_gap
    text = "".join(gap.join(form.format(value).replace(".", point) for value in box) + ending for box in boxes)
    with saved(text.encode(encoding), may_fail=False) as path:
        np.testing.assert_allclose(read_boxes(path, 80), np.reshape(boxes, (-1, 5)), atol=1e-7)


@given(header=st.one_of(st.just(struct.pack("<3iQ", 0, 2, 5, 0)), st.binary(max_size=24)), size=st.integers(0, 240))
def test_weights_load_only_if_their_size_fits(cpu, header, size):
    engine = engine_from_text(cpu, SMALL)
    with saved(header + bytes(size)) as path:
        covered = engine.load(path, needed=0)
        assert len(header) + size - {1: 4 * 36, 2: 4 * 50}[covered] in (16, 20) or size + len(header) - 4 * 98 in (
            16,
            20,
        )


@given(
    seen=st.integers(0, 2**32 - 1), version=st.sampled_from([(0, 1, 0), (0, 2, 0), (0, 2, 5)]), seed=st.integers(0, 99)
)
def test_weights_come_back_as_they_went(cpu, seen, version, seed):
    values, engine = np.random.default_rng(seed).bytes(4 * 50), engine_from_text(cpu, SMALL)
    with saved(struct.pack("<3iI" if version[1] == 1 else "<3iQ", *version, seen) + values, may_fail=False) as path:
        engine.load(path)
        engine.save(path)
        assert path.read_bytes() == struct.pack("<3iQ", 0, 2, 5, seen) + values


def test_old_files_with_adams_moments_or_transposed_matrices(cpu):
    values, engine = np.arange(50, dtype="<f4"), engine_from_text(cpu, SMALL, adam=1)
    with_moments = struct.pack("<4i", 0, 1, 0, 0) + np.insert(values, 36, np.full(48, -1)).tobytes()
    transposed = struct.pack("<4i", 1001, 0, 0, 0) + np.append(values[:38], values[38:].reshape(2, 6).T).tobytes()
    for content in (with_moments, transposed):
        with saved(content, may_fail=False) as path:
            engine.load(path)
        np.testing.assert_array_equal(np.concatenate([a.ravel() for own in arrays_of(engine) for a in own]), values)


def test_dontload_consumes_no_bytes(cpu):
    engine = engine_from_text(cpu, SMALL.replace("[connected]", "dontloadscales=1 [connected] dontload=1"))
    with saved(struct.pack("<3iQ", 0, 2, 5, 0) + np.arange(27, dtype="<f4").tobytes(), may_fail=False) as path:
        assert engine.load(path) == 2
    bias, gamma, _, _, weights = arrays_of(engine)[0]
    assert (list(bias), list(gamma), list(weights.ravel())) == ([0, 1, 2], [1, 1, 1], list(range(3, 27)))


def test_darknets_oddities_in_a_cfg(cpu, tmp_path, caplog):
    (path := tmp_path / "a.cfg").write_text(
        "[net]\nwidth=8\nwidth=9\nheight = 1 6\nchannels=3.7\nlearning_rate=0,01\n[conv]\nfilters=40 #32\n"
    )
    engine = engine_from_file(cpu, path)
    assert engine.model.last.y.shape == (1, 16, 8, 40) and engine.settings.channels == 3
    assert engine.settings.schedule.learning_rate == 0.01 and "a.cfg:3: width=9 is ignored" in caplog.text
