"""The encoding of TensorDicts, their chunks, and the record of what has arrived."""

import json
import random
import resource
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from tdrl import codec
from tdrl.collectors.rabbitmq import chunks
from tdrl.collectors.rabbitmq.address import Address
from tdrl.collectors.rabbitmq.ledger import Ledger
from tdrl.errors import BrokerError, MessageError
from tests.helpers import episode

SIZES = st.lists(st.integers(0, 3), max_size=2)


@st.composite
def tensordicts(draw, batch=(), depth=0):
    batch, entries = (*batch, *draw(SIZES)), {}
    for key in draw(st.sets(st.text(min_size=1, max_size=4), max_size=3)):
        if depth < 2 and draw(st.booleans()):
            entries[key] = draw(tensordicts(batch, depth + 1))
        else:
            values = torch.randn((*batch, *draw(SIZES))) * 100
            entries[key] = values.to(draw(st.sampled_from(list(codec._DTYPES.values()))))
    return TensorDict(entries, batch)


def assert_same(first, second):
    assert first.shape == second.shape
    if isinstance(first, torch.Tensor):
        assert first.dtype == second.dtype and first.equal(second)
    else:
        assert list(first.keys()) == list(second.keys())
        for key, value in first.items():
            assert_same(value, second[key])


@given(tensordicts(), st.dictionaries(st.text(), st.integers() | st.text()))
def test_round_trip(data, info):
    message = codec.decode(codec.encode(data, info), codec.layout_of(data))
    assert_same(data, message.data)
    assert message.info == info


def test_views_and_names_survive():
    shared = torch.arange(6.0).view(2, 3)
    data = TensorDict(
        {"a": shared.T, "b": shared.T, "c": shared[:1].T.expand(3, 4)}, [3], names=["t"]
    )
    back = codec.decode(codec.encode(data)).data
    assert_same(data, back)
    assert back.names == ["t"]


def with_header(payload, change):
    length = int.from_bytes(payload[10:18], "little")
    header = change(payload[18 : 18 + length].decode()).encode()
    return codec.seal(len(header).to_bytes(8, "little") + header + payload[18 + length :])


def test_mutated_messages_get_clean_refusals_in_bounded_memory():
    data, generator = episode(1, 4), random.Random(0)
    payload, layout = codec.encode(data), codec.layout_of(data)
    tokens = ["4", "-1", "2147483647", "1e999", "null", "[]", "{}", '"F32"', "[" * 5000, "true"]

    def splice(text):
        at = generator.randrange(len(text))
        return text[:at] + generator.choice(tokens) + text[at + generator.randrange(4) :]

    def renumber(text):
        at = generator.choice([index for index, letter in enumerate(text) if letter.isdigit()])
        return text[:at] + generator.choice(tokens) + text[at + 1 :]

    peak, refused = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    for trial in range(6000):
        body = bytearray(payload[10:])
        body[generator.randrange(len(body))] = generator.randrange(256)
        # Sealed anew, or the checksum would stop them all.
        mutants = codec.seal(bytes(body[: generator.choice([None, trial % len(body)])]))
        mutants = mutants, with_header(payload, splice), with_header(payload, renumber)
        try:
            decoded = codec.decode(mutants[trial % 3], layout if trial % 2 else None).data
            assert not trial % 2 or codec.layout_of(decoded) == layout
        except MessageError:
            refused += 1
        with suppress(MessageError):
            chunks.Assembler().add(b"TDRC" + generator.randbytes(generator.randrange(40)))
    assert refused > 5000
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.2 * peak


def deeply_nested(header):
    header, tree = json.loads(header), {"batch_size": [], "names": [], "entries": {}}
    for _ in range(17):
        tree = {**tree, "entries": {"x": tree}}
    return json.dumps({**header, "__metadata__": {"tree": json.dumps({"data": tree, "info": {}})}})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: b"\x80\x04" + p[2:], "not a tdrl message"),
        (lambda p: p[:4] + b"\x02" + p[5:], "format version 2"),
        (lambda p: p[:-1] + b"?", "checksum"),
        (lambda p: with_header(p, deeply_nested), "deeper than 16"),
        (lambda p: with_header(p, lambda h: h.replace("[4,2]", "[4,999999999]")), "more bytes"),
        (lambda p: codec.encode(episode(1, 4).exclude("action")), "'action'.* is None"),
    ],
)
def test_refusals_name_the_cause(spoil, message):
    with pytest.raises(MessageError, match=message):
        codec.decode(spoil(codec.encode(episode(1, 4))), codec.layout_of(episode(1, 4)))


@given(st.binary(min_size=1, max_size=50), st.randoms())
def test_chunks_join_in_any_order_and_with_repeats(payload, generator):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_BYTES", 7)
        assembler, pieces = chunks.Assembler(), list(chunks.split(payload, 3, 5))
        generator.shuffle(pieces)
        assert not any(assembler.add(piece) for piece in 2 * pieces[:-1])
        parcel = assembler.add(pieces[-1])
    assert (parcel.sender, parcel.number, parcel.payload) == (3, 5, payload)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9))))
def test_the_ledger_admits_each_batch_once_and_joins_only_neighbours(arrivals):
    ledger, admitted, last_of_source = Ledger(), [], {}
    for worker, number in arrivals:
        if not ledger.has(worker, number):
            source = ledger.enter(worker, number, 1)
            assert last_of_source.get(source, (worker, number - 1)) == (worker, number - 1)
            last_of_source[source] = worker, number
            admitted.append((worker, number))
    assert sorted(admitted) == sorted(set(arrivals))


@pytest.mark.parametrize(("typed", "password"), [("p%40ss", "p@ss"), ("p@s/s :#", "p@s/s :#")])
def test_an_address_keeps_its_password_to_itself(typed, password):
    address = Address.parse(f"AMQP://ann:{typed}@127.0.0.1:1/lab?heartbeat=3")
    parameters = address.parameters()
    assert (parameters.credentials.password, parameters.virtual_host) == (password, "lab")
    assert "ann@127.0.0.1:1" in repr(address) and typed not in repr(address)
    with pytest.raises(BrokerError, match="Did you mean heartbeat"):
        Address.parse("amqp://127.0.0.1:1?hartbeat=3")
