"""Builders of small synthetic points for the storage tests."""

import uuid

from recall_agent.storage.protocol import DenseVector, Point, VectorSpace

VECTOR_SPACE = VectorSpace("plane", 2)
KIM, LEE = "a" * 32, "b" * 32


def derive_point_id(number):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, str(number)))


def build_vector(x, y):
    return DenseVector(VECTOR_SPACE.name, [x, y])


def build_point(number, dense=None, keywords=None, **payload):
    return Point(derive_point_id(number), {"number": number, **payload}, dense, keywords or {})


def list_point_numbers(points):
    return [point.payload["number"] for point in points]
