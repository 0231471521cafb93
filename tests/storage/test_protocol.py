"""Contract tests that every storage backend must pass."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from recall_agent.errors import StorageError, UnknownVectorError
from recall_agent.storage.protocol import (
    HEADER_ID,
    PAGE_SIZE,
    DenseVector,
    HasId,
    IsEmpty,
    NoneOf,
    OneOf,
    Owner,
    Point,
    Query,
    Range,
    VectorSpace,
    match_any,
    scan_points,
)
from recall_agent.storage.remote import RemoteBackend
from tests.storage.points import (
    KIM,
    LEE,
    VECTOR_SPACE,
    build_point,
    build_vector,
    derive_point_id,
    list_point_numbers,
)

VECTOR_SPACE_3D = VectorSpace("cube", 3)


@pytest.fixture
def collection(backend):
    collection = backend.get_collection(KIM)
    collection.prepare(VECTOR_SPACE)
    return collection


def run_query(collection, conditions=(), limit=10, **options):
    [points] = collection.query([Query(conditions, limit, **options)])
    return points


def test_an_unknown_user_reads_as_empty_and_nothing_is_created(backend):
    collection = backend.get_collection(KIM)
    assert collection.get([derive_point_id(1)]) == []
    assert collection.query([Query([], 5, build_vector(1, 0)), Query([], 5, {1: 1.0})]) == [[], []]
    assert collection.scroll([], None) == ([], None)
    assert collection.count([]) == 0
    collection.patch({derive_point_id(1): {"status": "read"}})
    collection.set_vectors({derive_point_id(1): build_vector(1, 0)})
    collection.drop_vectors(VECTOR_SPACE.name)
    collection.delete([derive_point_id(1)])
    collection.drop()
    assert backend.list_keys() == []


def test_a_payload_round_trips(collection):
    payload = {
        "text": "日本語 🐝 \0",
        "a.b": {"c": [1, 2.5, None, True]},
        "time": 1767225600.123456,
    }
    written = build_point(1, **payload)
    collection.upsert([written])
    [point] = collection.get([derive_point_id(1), derive_point_id(2)])
    assert (point.id, point.payload) == (written.id, written.payload)


def test_an_upsert_replaces_the_whole_point(collection):
    collection.upsert([build_point(1, build_vector(1, 0), {7: 1.0}, kind="fact", status="new")])
    collection.upsert([build_point(1, kind="audit")])
    assert [point.payload for point in scan_points(collection, [])] == [
        {"number": 1, "kind": "audit"}
    ]
    assert (
        run_query(collection, vector=build_vector(1, 0))
        == run_query(collection, vector={7: 1.0})
        == []
    )


def test_empty_writes_and_reads_do_nothing(collection):
    collection.upsert([build_point(1)])
    collection.upsert([])
    collection.patch({})
    collection.set_vectors({})
    collection.delete([])
    assert collection.get([]) == collection.query([]) == []
    assert collection.count([]) == 1


def test_conditions_select_the_same_points_in_every_kind_of_read(collection):
    collection.upsert(
        [
            build_point(1, kind="fact", tags=["red", "big"], time=1767225600.001),
            build_point(2, kind="fact", tags=["red"], time=1767225600.002),
            build_point(3, kind="message", tags=[], time=1767225601),
            build_point(4, kind="Fact", time=None),
        ]
    )
    for conditions, expected in [
        ([], [1, 2, 3, 4]),
        ([match_any("kind", "fact")], [1, 2]),
        ([match_any("kind", "fact", "message"), match_any("tags", "big")], [1]),
        ([NoneOf("tags", ["big"])], [2, 3, 4]),
        ([Range("time", above=1767225600.001)], [2, 3]),
        ([Range("time", up_to=1767225600.002)], [1, 2]),
        (
            [
                HasId([derive_point_id(2), derive_point_id(3), derive_point_id(9)]),
                match_any("kind", "fact"),
            ],
            [2],
        ),
        ([OneOf("kind", [])], []),
        ([HasId([])], []),
        ([NoneOf("kind", [])], [1, 2, 3, 4]),
    ]:
        assert sorted(list_point_numbers(scan_points(collection, conditions))) == expected, (
            conditions
        )
        assert sorted(list_point_numbers(run_query(collection, conditions))) == expected, conditions
        assert collection.count(conditions) == len(expected), conditions


def test_dense_queries_rank_by_cosine(collection):
    collection.upsert(
        [
            build_point(1, build_vector(0, 5)),
            build_point(2, build_vector(3, 0)),
            build_point(3, build_vector(1, 1)),
            build_point(4),
        ]
    )
    points = run_query(collection, vector=build_vector(2, 0))
    assert list_point_numbers(points) == [2, 3, 1]
    assert [point.score for point in points] == pytest.approx([1, math.sqrt(0.5), 0], abs=1e-6)
    [without_payload] = run_query(
        collection, vector=build_vector(2, 0), limit=1, offset=1, with_payload=False
    )
    assert without_payload.id == derive_point_id(3)


def test_sparse_queries_weight_terms_by_idf(collection):
    rare, common = 2**32 - 1, 5
    collection.upsert([build_point(n, keywords={common: 1.0}) for n in (1, 2, 3)])
    collection.upsert([build_point(4, keywords={rare: 1.0}), build_point(5, keywords={6: 1.0})])
    points = run_query(collection, vector={rare: 1.0, common: 1.0})
    assert (list_point_numbers(points)[0], len(points)) == (4, 4)
    assert points[0].score == pytest.approx(math.log(1 + 4.5 / 1.5))
    assert run_query(collection, vector={}) == run_query(collection, vector={99: 1.0}) == []


def test_negative_sparse_weights_reverse_the_ranking(collection):
    collection.upsert([build_point(n, keywords={5: float(n)}) for n in (1, 2, 3)])
    assert list_point_numbers(run_query(collection, vector={5: -1.0}, limit=2)) == [1, 2]


def test_order_by_sorts_descending_and_accepts_an_offset(collection):
    collection.upsert(
        [build_point(n, kind="fact", time=n / 2) for n in range(30)] + [build_point(99)]
    )
    assert list_point_numbers(run_query(collection, order_by="time", limit=3)) == [29, 28, 27]
    assert list_point_numbers(run_query(collection, order_by="time", limit=3, offset=28)) == [1, 0]
    conditions = [match_any("kind", "fact"), Range("time", up_to=5)]
    assert list_point_numbers(
        run_query(collection, conditions, order_by="time", limit=2, offset=1)
    ) == [9, 8]


def test_a_scan_returns_every_page(collection):
    point_count = 2 * PAGE_SIZE + 1
    collection.upsert([build_point(n) for n in range(point_count)])
    assert sorted(point.id for point in scan_points(collection, [])) == sorted(
        map(derive_point_id, range(point_count))
    )
    first_page, _ = collection.scroll([], None)
    assert collection.scroll([], first_page[9].id)[0][:5] == first_page[9:14]


def test_a_patch_keeps_other_fields_and_creates_no_points(collection):
    collection.upsert(
        [build_point(1, build_vector(1, 0), status="unread", kind="message", until=4.0)]
    )
    collection.patch(
        {
            derive_point_id(2): {"status": "read"},
            derive_point_id(1): {"status": "read", "until": None},
        }
    )
    [point] = run_query(collection, [match_any("status", "read")], vector=build_vector(1, 0))
    assert point.payload["kind"] == "message"
    assert point.payload.get("until") is None
    assert collection.count([Range("until", above=0)]) == 0
    assert collection.count([]) == 1


@pytest.mark.parametrize("compact", [True, False])
def test_deleting_leaves_the_rest_searchable(collection, compact):
    collection.upsert(
        [build_point(n, build_vector(1, n), {n: 1.0}, time=n) for n in range(3)] + [build_point(3)]
    )
    collection.delete([derive_point_id(0), derive_point_id(77)], compact=compact)
    assert list_point_numbers(run_query(collection, vector=build_vector(1, 0))) == [1, 2]
    assert list_point_numbers(run_query(collection, vector={0: 1.0, 2: 1.0})) == [2]
    assert list_point_numbers(run_query(collection, order_by="time")) == [2, 1]
    assert collection.count([]) == 3


def test_vectors_migrate_to_another_vector_space(collection):
    collection.upsert([build_point(1, build_vector(1, 0), {7: 1.0})])
    vector_3d = DenseVector(VECTOR_SPACE_3D.name, [0, 0, 1])
    collection.prepare(VECTOR_SPACE_3D)
    collection.set_vectors({derive_point_id(2): vector_3d, derive_point_id(1): vector_3d})
    assert (
        list_point_numbers(run_query(collection, vector=build_vector(1, 0)))
        == list_point_numbers(run_query(collection, vector=vector_3d))
        == [1]
    )
    collection.drop_vectors(VECTOR_SPACE.name)
    collection.delete([derive_point_id(2)])
    assert (
        list_point_numbers(run_query(collection, vector=vector_3d))
        == list_point_numbers(run_query(collection, vector={7: 1.0}))
        == [1]
    )
    collection.prepare(VECTOR_SPACE)
    assert run_query(collection, vector=build_vector(1, 0)) == []
    assert collection.count([]) == 1


def test_a_query_in_an_unknown_space_is_an_error(collection):
    for _ in ("when empty", "with points"):
        with pytest.raises(UnknownVectorError):
            run_query(collection, vector=DenseVector(VECTOR_SPACE_3D.name, [0, 0, 1]))
        collection.upsert([build_point(1, build_vector(1, 0))])


@pytest.mark.parametrize(
    "invalid_point",
    [
        build_point(2, DenseVector(VECTOR_SPACE.name, [1, 2, 3])),
        build_point(2, DenseVector("unknown", [1, 2])),
        build_point(2, build_vector(math.nan, 1)),
        build_point(2, build_vector(math.inf, 1)),
        build_point(2, text="\ud800"),
    ],
    ids=["size", "space", "nan", "infinity", "surrogate"],
)
def test_an_invalid_point_is_rejected_without_corruption(backend, collection, invalid_point):
    with pytest.raises(StorageError):
        collection.upsert([build_point(1, build_vector(1, 0)), invalid_point])
    collection.upsert([build_point(3)])
    # A server may store the valid points of a rejected batch.
    allowed = [{3}, {1, 3}] if isinstance(backend, RemoteBackend) else [{3}]
    assert set(list_point_numbers(scan_points(collection, []))) in allowed


def test_users_with_the_same_point_ids_are_isolated(backend, collection):
    other_collection = backend.get_collection(LEE)
    other_collection.prepare(VECTOR_SPACE)
    collection.upsert([build_point(n, build_vector(1, 0), {7: 1.0}, thread="kim") for n in (1, 2)])
    other_collection.upsert(
        [build_point(n, build_vector(1, 0), {7: 1.0}, thread="lee") for n in (1, 2)]
    )
    collection.patch({derive_point_id(1): {"thread": "patched"}})
    collection.delete([derive_point_id(2)])
    collection.drop_vectors(VECTOR_SPACE.name)
    assert backend.list_keys() == [KIM, LEE]
    assert [point.payload["thread"] for point in scan_points(collection, [])] == ["patched"]

    collection.drop()
    assert (backend.list_keys(), collection.count([])) == ([LEE], 0)
    for points in (
        other_collection.get([derive_point_id(1), derive_point_id(2)]),
        run_query(other_collection, vector=build_vector(1, 0)),
        run_query(other_collection, vector={7: 1.0}),
    ):
        assert {point.id: point.payload["thread"] for point in points} == {
            derive_point_id(1): "lee",
            derive_point_id(2): "lee",
        }


def test_a_dropped_collection_can_be_recreated(collection):
    collection.upsert([build_point(1)])
    collection.drop()
    collection.prepare(VECTOR_SPACE)
    collection.upsert([build_point(2)])
    assert list_point_numbers(scan_points(collection, [])) == [2]


def test_concurrent_first_writes_create_one_collection(backend):
    def write(number):
        collection = backend.get_collection(KIM)
        collection.prepare(VECTOR_SPACE)
        collection.upsert(
            [build_point(number, build_vector(1, 0), kind="fact"), build_point(99, kind="fact")]
        )

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(write, range(20)))
    assert backend.list_keys() == [KIM]
    assert backend.get_collection(KIM).count([match_any("kind", "fact")]) == 21


def test_owners_are_listed_by_their_headers(backend, monkeypatch):
    monkeypatch.setattr("recall_agent.storage.remote.collection.PAGE_SIZE", 2)
    owners = [Owner("user", "kim"), Owner("space", "kim"), Owner("user", "李")]
    for digit, (kind, name) in enumerate(owners):
        collection = backend.get_collection(str(digit) * 32)
        collection.prepare(VECTOR_SPACE)
        collection.upsert([Point(HEADER_ID, {"kind": "header", kind: name})])
    assert sorted(backend.list_owners()) == sorted(owners)
    assert backend.list_owners("1" * 8) == [owners[1]]
    collection.drop()
    assert sorted(backend.list_owners()) == sorted(owners[:2])


def test_is_empty_matches_a_missing_field(collection):
    collection.upsert([build_point(1, thread="a"), build_point(2)])
    assert list_point_numbers(scan_points(collection, [IsEmpty("thread")])) == [2]


def test_an_id_is_found_by_prefix(collection):
    collection.upsert([build_point(n) for n in range(PAGE_SIZE + 50)])
    last_id = max(map(derive_point_id, range(PAGE_SIZE + 50)))
    assert collection.find_ids_by_prefix(last_id[:8]) == [last_id]
    assert collection.find_ids_by_prefix("00000000") == []


@pytest.mark.parametrize(
    "order",
    [{"vector": build_vector(1, 0)}, {"vector": {7: 1.0}}, {"order_by": "time"}, {}],
    ids=str,
)
def test_a_query_sees_each_change_to_a_point(collection, order):
    def write(status):
        collection.upsert(
            [build_point(1, build_vector(1, 0), keywords={7: 1.0}, time=1, status=status)]
        )

    def patch(status):
        collection.patch({derive_point_id(1): {"status": status}})

    def delete_and_write(status):
        collection.delete([derive_point_id(1)], compact=False)
        write(status)

    for number, change in enumerate([write, patch, patch, write, delete_and_write, patch]):
        change(str(number))
        assert [point.payload["status"] for point in run_query(collection, **order)] == [
            str(number)
        ]
