from lsqfront.v1 import array_pb2 as _array_pb2
from lsqfront.v1 import problem_pb2 as _problem_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATUS_UNSPECIFIED: _ClassVar[Status]
    STATUS_SOLVED: _ClassVar[Status]
    STATUS_LOCAL_MINIMUM: _ClassVar[Status]
    STATUS_INACCURATE: _ClassVar[Status]
    STATUS_INFEASIBLE: _ClassVar[Status]
    STATUS_LIMIT: _ClassVar[Status]
STATUS_UNSPECIFIED: Status
STATUS_SOLVED: Status
STATUS_LOCAL_MINIMUM: Status
STATUS_INACCURATE: Status
STATUS_INFEASIBLE: Status
STATUS_LIMIT: Status

class NamedNumber(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: float
    def __init__(self, name: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...

class Minimum(_message.Message):
    __slots__ = ("x", "cost", "starts")
    X_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    x: _array_pb2.Array
    cost: float
    starts: int
    def __init__(self, x: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., cost: _Optional[float] = ..., starts: _Optional[int] = ...) -> None: ...

class MethodReason(_message.Message):
    __slots__ = ("method", "reason")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    method: str
    reason: str
    def __init__(self, method: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Explanation(_message.Message):
    __slots__ = ("methods",)
    METHODS_FIELD_NUMBER: _ClassVar[int]
    methods: _containers.RepeatedCompositeFieldContainer[MethodReason]
    def __init__(self, methods: _Optional[_Iterable[_Union[MethodReason, _Mapping]]] = ...) -> None: ...

class Solution(_message.Message):
    __slots__ = ("x", "status", "weights", "costs", "error", "method", "message", "multipliers", "conflicts", "blocks", "exchange_rate", "score", "rank", "null_space", "standard_errors", "covariance", "minima", "iterations", "seconds", "column_weights", "attempts", "server_version")
    X_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    MULTIPLIERS_FIELD_NUMBER: _ClassVar[int]
    CONFLICTS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_RATE_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    NULL_SPACE_FIELD_NUMBER: _ClassVar[int]
    STANDARD_ERRORS_FIELD_NUMBER: _ClassVar[int]
    COVARIANCE_FIELD_NUMBER: _ClassVar[int]
    MINIMA_FIELD_NUMBER: _ClassVar[int]
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    COLUMN_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    SERVER_VERSION_FIELD_NUMBER: _ClassVar[int]
    x: _array_pb2.Array
    status: Status
    weights: _containers.RepeatedCompositeFieldContainer[NamedNumber]
    costs: _containers.RepeatedCompositeFieldContainer[NamedNumber]
    error: float
    method: str
    message: str
    multipliers: _containers.RepeatedCompositeFieldContainer[_problem_pb2.NamedArray]
    conflicts: _containers.RepeatedCompositeFieldContainer[_problem_pb2.NamedArray]
    blocks: _containers.RepeatedCompositeFieldContainer[_problem_pb2.Block]
    exchange_rate: float
    score: float
    rank: int
    null_space: _array_pb2.Array
    standard_errors: _array_pb2.Array
    covariance: _array_pb2.Array
    minima: _containers.RepeatedCompositeFieldContainer[Minimum]
    iterations: int
    seconds: float
    column_weights: _array_pb2.Array
    attempts: _containers.RepeatedCompositeFieldContainer[MethodReason]
    server_version: str
    def __init__(self, x: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., status: _Optional[_Union[Status, str]] = ..., weights: _Optional[_Iterable[_Union[NamedNumber, _Mapping]]] = ..., costs: _Optional[_Iterable[_Union[NamedNumber, _Mapping]]] = ..., error: _Optional[float] = ..., method: _Optional[str] = ..., message: _Optional[str] = ..., multipliers: _Optional[_Iterable[_Union[_problem_pb2.NamedArray, _Mapping]]] = ..., conflicts: _Optional[_Iterable[_Union[_problem_pb2.NamedArray, _Mapping]]] = ..., blocks: _Optional[_Iterable[_Union[_problem_pb2.Block, _Mapping]]] = ..., exchange_rate: _Optional[float] = ..., score: _Optional[float] = ..., rank: _Optional[int] = ..., null_space: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., standard_errors: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., covariance: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., minima: _Optional[_Iterable[_Union[Minimum, _Mapping]]] = ..., iterations: _Optional[int] = ..., seconds: _Optional[float] = ..., column_weights: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., attempts: _Optional[_Iterable[_Union[MethodReason, _Mapping]]] = ..., server_version: _Optional[str] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("stage", "iteration", "cost", "x")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    stage: str
    iteration: int
    cost: float
    x: _array_pb2.Array
    def __init__(self, stage: _Optional[str] = ..., iteration: _Optional[int] = ..., cost: _Optional[float] = ..., x: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...
