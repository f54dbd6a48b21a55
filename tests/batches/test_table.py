"""A batch's results as pandas and polars tables, and a table as its input."""

import io
import json
from dataclasses import dataclass, make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest
import reactivex

import reactive_chat as rc
from reactive_chat import ChatClient, ChatResponse, ConfigurationError, Usage, batch
from reactive_chat.testing import FakeChatModel
from tests.batches.support import create_echo_model
from tests.batches.test_batch import HANG, Reply, make_echo_model, stream_until_sigint

FIXED_COLUMNS = (
    "item value text prompt_tokens completion_tokens total_tokens error cost model finish_reason resumed"
).split()


class Mood(Enum):
    GOOD = "good"


@dataclass
class Address:
    city: str
    zip_code: int | None


FIELDS = {
    "mood": Mood,
    "label": Literal["a", "b"],
    "stars": int | None,
    "score": float,
    "is_spam": bool,
    "day": date,
    "price": Decimal,
    "tags": list[str],
    "address": Address,
    "earlier": list[Address] | None,
    "note": str | None,
}
ADDRESS_TYPE = pl.Struct({"city": pl.String, "zip_code": pl.Int64})
SCHEMA = {
    "mood": pl.String,
    "label": pl.String,
    "stars": pl.Int64,
    "score": pl.Float64,
    "is_spam": pl.Boolean,
    "day": pl.Date,
    "price": pl.Decimal(38, 9),
    "tags": pl.List(pl.String),
    "address": ADDRESS_TYPE,
    "earlier": pl.List(ADDRESS_TYPE),
    "note": pl.String,
}
ANSWER = {"mood": "good", "label": "a", "stars": None, "score": 1, "is_spam": False, "day": "2026-01-02"}
ANSWER |= {"price": "1.25", "tags": [], "address": {"city": "Oslo", "zip_code": None}}
ANSWER |= {"earlier": None, "note": None}
ENTITY_TYPES = {
    "dataclass": make_dataclass("Review", FIELDS.items()),
    "pydantic": pydantic.create_model("Review", **FIELDS),
    "msgspec": msgspec.defstruct("Review", FIELDS.items()),
    "typed_dict": TypedDict("Review", FIELDS),
}
TABLE_METHODS = pytest.mark.parametrize("method", ["to_dataframe", "to_polars"])


def create_entity_batch(answers, entity_type, **options):
    client = ChatClient(create_model_of_prompts())
    return batch(
        answers, lambda text: client.prompt(text).output(entity_type, retries=0).stream().entity(), **options
    )


def create_model_of_prompts():
    return FakeChatModel(lambda prompt: (prompt.messages[-1].text, Usage(3, 2)))


def reload_polars(table):
    table.write_parquet(buffer := io.BytesIO())
    return pl.read_parquet(buffer.getvalue())


def reload_pandas(table):
    return pd.read_parquet(io.BytesIO(table.to_parquet()))


@pytest.mark.parametrize("name", ENTITY_TYPES)
def test_fields_become_typed_columns_whichever_rows_fail(name):
    rows = create_entity_batch(["invalid", json.dumps(ANSWER)], ENTITY_TYPES[name])
    table = rows.to_polars()
    assert table.columns == [*FIXED_COLUMNS, *FIELDS] and table.select(*FIELDS).schema == SCHEMA
    expected = ANSWER | {"day": date(2026, 1, 2), "price": Decimal("1.25")}
    assert table.select(*FIELDS).to_dicts() == [dict.fromkeys(FIELDS), expected]
    assert table["value"].to_list() == [None, expected] and table["error"][0].startswith(
        "InvalidOutputError: "
    )
    assert (
        table.select("model", "finish_reason", "resumed", "cost").rows()
        == [("fake", "stop", False, None)] * 2
    )
    assert reload_polars(table).equals(table)
    failed = create_entity_batch(["invalid"], ENTITY_TYPES[name])
    assert failed.to_polars().schema == table.schema

    frame = rows.to_dataframe(storable=True)
    assert frame.dtypes.equals(failed.to_dataframe(storable=True).dtypes)
    assert list(frame.dtypes[["stars", "score", "is_spam", "note"]]) == ["Int64", "Float64", "boolean", "str"]
    assert pl.read_parquet(frame.to_parquet()).columns == table.columns
    stored = reload_pandas(frame).iloc[1]
    assert (stored.day, stored.price, stored.address) == (
        expected["day"],
        expected["price"],
        ANSWER["address"],
    )


def test_pandas_table_keeps_the_original_objects():
    frame = create_entity_batch(["invalid", json.dumps(ANSWER)], ENTITY_TYPES["pydantic"]).to_dataframe()
    assert isinstance(frame.error[0], rc.OutputError) and frame.value[1].mood is Mood.GOOD
    assert frame.mood[1] == "good"


class Note(TypedDict):
    title: str
    page: NotRequired[int]


@dataclass
class Node:
    name: str
    children: list[Node]
    counts: dict[str, int]


def test_absent_keys_recursive_types_and_dynamic_keys_have_stable_columns():
    assert create_entity_batch(['{"title": "a"}'], Note).to_polars().schema["page"] == pl.Int64
    leaf = {"name": "b", "children": [], "counts": {}}
    answer = json.dumps({"name": "a", "children": [leaf], "counts": {"x": 1}})
    table = reload_polars(create_entity_batch([answer], Node).to_polars())
    assert json.loads(table["counts"][0]) == {"x": 1} and table["children"][0][0]["name"] == "b"


def test_a_union_has_the_fields_of_every_member():
    table = create_entity_batch(['{"title": "a"}'], Note | Address).to_polars()
    assert table.columns == [*FIXED_COLUMNS, "title", "page", "city", "zip_code"]


def test_a_mapped_entity_has_only_its_own_fields():
    stream = ChatClient(FakeChatModel('{"title": "a"}')).prompt("Hi").output(Note).stream().entity()
    table = batch([1], lambda _: stream.map(lambda note: {"size": len(note)})).to_polars()
    assert table.columns == [*FIXED_COLUMNS, "size"]


OSLO = timezone(timedelta(hours=1))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2.5], [1.0, 2.5]),
        ([1, "a", True], ["1", "a", "true"]),
        ([2**70, 1], [str(2**70), "1"]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        ([Decimal("1e-20"), Decimal(5)], None),
        ([Decimal("1e40"), Decimal("Infinity")], ["1E+40", "Infinity"]),
        ([datetime(2026, 1, 1, 1, tzinfo=OSLO)], [datetime(2026, 1, 1, tzinfo=UTC)]),
        ([datetime(2026, 1, 1), date(2026, 1, 1)], ["2026-01-01T00:00:00", "2026-01-01"]),
        ([datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 1, tzinfo=OSLO)], None),
        ([pd.Timestamp("2026-01-01 00:00:00.000000001")], [datetime(2026, 1, 1)]),
        ([pd.Series({"a": 1})], [{"a": 1}]),
        ([time(1, 2)], None),
        ([timedelta(seconds=3)], None),
        ([b"\xff"], None),
        ([Path("a.png")], ["a.png"]),
        ([{}], ["{}"]),
        ([{"a": 1}, {"b": [None]}], [{"a": 1, "b": None}, {"a": None, "b": [None]}]),
        ([[{"a": [Decimal(1)]}, None], []], None),
        ([("a", 1), {"b"}], [["a", "1"], ["b"]]),
        ([np.int64(1), pd.NA, np.nan], [1, None, None]),
        ([np.array([1, 2])], [[1, 2]]),
        ([np.datetime64("2026-01-01", "ns"), pd.Timestamp("2026-01-01")], [datetime(2026, 1, 1)] * 2),
        (["a\ud83d"], ["a\\ud83d"]),
    ],
    ids=ascii,
)
def test_any_cell_can_be_stored(values, expected):
    rows = batch([{"cell": value} for value in values], reactivex.just)
    table = reload_polars(rows.to_polars())
    assert table["cell"].to_list() == (expected or values) == table["item"].struct["cell"].to_list()
    assert pl.read_parquet(rows.to_dataframe(storable=True).to_parquet())["cell"].to_list() == (
        expected or values
    )


def test_a_stored_response_can_be_loaded():
    table = reload_polars(batch(["a", None], create_echo_model().stream).to_polars())
    assert table.columns == FIXED_COLUMNS and table["text"].to_list() == ["a!", None]
    assert ChatResponse.from_json(table["value"][0]).text == "a!"
    assert reload_polars(batch([], reactivex.just).to_polars()).columns == FIXED_COLUMNS


@TABLE_METHODS
def test_a_clash_stops_the_batch_early_and_keeps_the_paid_rows(method):
    model = FakeChatModel('{"model": "T"}', delay=0.001)
    stream = ChatClient(model).prompt("Hi").output(make_dataclass("Car", [("model", str)])).stream().entity()
    with pytest.raises(ConfigurationError, match=r"field 'model'.*field_prefix='value_'") as raised:
        getattr(batch(range(500), lambda _: stream, 4), method)()
    assert list(raised.value.table["value_model"]).count("T") == len(model.prompts) <= 4
    build_table = getattr(batch([1], lambda _: stream), method)
    assert list(build_table(field_prefix="car_")["car_model"]) == ["T"]
    assert list(build_table(field_prefix=None).columns) == FIXED_COLUMNS


def test_a_clash_in_the_last_row_keeps_every_row():
    with pytest.raises(ConfigurationError, match="'text' of row 2") as raised:
        batch([{"a": 1}, {"a": 2}, {"text": "b"}], reactivex.just).to_polars()
    assert raised.value.table["value_a"].to_list() == [1, 2, None]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_sigint_returns_a_table_that_can_be_stored(server, library):
    stream_row = stream_until_sigint(server, make_echo_model(server, a=Reply(HANG)), 2)
    rows = batch(pl.DataFrame({"name": ["a", "b"]}), lambda row: stream_row(row["name"]))
    with pytest.warns(UserWarning, match="KeyboardInterrupt") as warnings:
        table = rows.to_polars() if library == "polars" else rows.to_dataframe(storable=True)
    stored = reload_polars(table) if library == "polars" else reload_pandas(table)
    assert list(stored["item"]) == [{"name": "a"}, {"name": "b"}] and stored["text"][1] == "b!"
    assert "stopped" in stored["error"][0] and warnings[0].filename == __file__


@TABLE_METHODS
def test_a_stop_before_any_success_raises(method):
    with pytest.raises(rc.AuthenticationError):
        getattr(batch("a b".split(), FakeChatModel(rc.AuthenticationError("401")).stream), method)()


@pytest.mark.parametrize("library", [pd, pl])
def test_a_dataframe_gives_a_dict_for_each_row(library):
    rows = list(batch(library.DataFrame({"user id": [2**60 + 1], "score": [0.5]}), reactivex.just))
    assert repr([row.item for row in rows]) == repr([{"user id": 2**60 + 1, "score": 0.5}])


def test_dataframe_rows_keep_their_index_and_resume_by_their_cells(tmp_path):
    index = pd.MultiIndex.from_tuples([("x", 1), ("x", 1), ("y", 2)], names=["group", "number"])
    frame, model = pd.DataFrame({"name": ["a", "b", "c"], "count": [1, 2, 3]}, index), create_echo_model()

    def run_batch(items):
        return batch(
            items, lambda row: model.stream(row["name"]), checkpoint=tmp_path / "rows"
        ).to_dataframe()

    table = run_batch(frame)
    assert table.index.equals(index) and table.index.names == index.names and not table.resumed.any()
    assert list(run_batch(frame[::-1].reset_index(drop=True)).text) == ["c!", "b!", "a!"]
    assert list(run_batch(pl.DataFrame({"count": [1, 9], "name": ["a", "b"]})).resumed) == [True, False]
    assert len(model.prompts) == 4
