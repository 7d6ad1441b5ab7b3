from lsqfront.v1 import array_pb2 as _array_pb2
from lsqfront.v1 import operator_pb2 as _operator_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Term(_message.Message):
    __slots__ = ("name", "a", "b", "weight", "row_weights", "loss", "loss_scale", "group_size", "group_labels")
    NAME_FIELD_NUMBER: _ClassVar[int]
    A_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    ROW_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    LOSS_SCALE_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    GROUP_LABELS_FIELD_NUMBER: _ClassVar[int]
    name: str
    a: _operator_pb2.Operator
    b: _array_pb2.Array
    weight: float
    row_weights: _array_pb2.Array
    loss: str
    loss_scale: float
    group_size: int
    group_labels: _array_pb2.Array
    def __init__(self, name: _Optional[str] = ..., a: _Optional[_Union[_operator_pb2.Operator, _Mapping]] = ..., b: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., weight: _Optional[float] = ..., row_weights: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., loss: _Optional[str] = ..., loss_scale: _Optional[float] = ..., group_size: _Optional[int] = ..., group_labels: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...

class Equality(_message.Message):
    __slots__ = ("name", "c", "d", "multipliers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    C_FIELD_NUMBER: _ClassVar[int]
    D_FIELD_NUMBER: _ClassVar[int]
    MULTIPLIERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    c: _operator_pb2.Operator
    d: _array_pb2.Array
    multipliers: bool
    def __init__(self, name: _Optional[str] = ..., c: _Optional[_Union[_operator_pb2.Operator, _Mapping]] = ..., d: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., multipliers: bool = ...) -> None: ...

class Inequality(_message.Message):
    __slots__ = ("name", "g", "lower", "upper", "multipliers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    G_FIELD_NUMBER: _ClassVar[int]
    LOWER_FIELD_NUMBER: _ClassVar[int]
    UPPER_FIELD_NUMBER: _ClassVar[int]
    MULTIPLIERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    g: _operator_pb2.Operator
    lower: _array_pb2.Array
    upper: _array_pb2.Array
    multipliers: bool
    def __init__(self, name: _Optional[str] = ..., g: _Optional[_Union[_operator_pb2.Operator, _Mapping]] = ..., lower: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., upper: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., multipliers: bool = ...) -> None: ...

class NormLimit(_message.Message):
    __slots__ = ("name", "f", "at_most", "centre", "group_size", "group_labels", "multipliers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    F_FIELD_NUMBER: _ClassVar[int]
    AT_MOST_FIELD_NUMBER: _ClassVar[int]
    CENTRE_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    GROUP_LABELS_FIELD_NUMBER: _ClassVar[int]
    MULTIPLIERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    f: _operator_pb2.Operator
    at_most: _array_pb2.Array
    centre: _array_pb2.Array
    group_size: int
    group_labels: _array_pb2.Array
    multipliers: bool
    def __init__(self, name: _Optional[str] = ..., f: _Optional[_Union[_operator_pb2.Operator, _Mapping]] = ..., at_most: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., centre: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., group_size: _Optional[int] = ..., group_labels: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., multipliers: bool = ...) -> None: ...

class Bounds(_message.Message):
    __slots__ = ("lower", "upper")
    LOWER_FIELD_NUMBER: _ClassVar[int]
    UPPER_FIELD_NUMBER: _ClassVar[int]
    lower: _array_pb2.Array
    upper: _array_pb2.Array
    def __init__(self, lower: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., upper: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("name", "start", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    start: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., start: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Problem(_message.Message):
    __slots__ = ("terms", "constraints", "bounds", "shape", "blocks", "inequalities", "norm_limits")
    TERMS_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINTS_FIELD_NUMBER: _ClassVar[int]
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    INEQUALITIES_FIELD_NUMBER: _ClassVar[int]
    NORM_LIMITS_FIELD_NUMBER: _ClassVar[int]
    terms: _containers.RepeatedCompositeFieldContainer[Term]
    constraints: _containers.RepeatedCompositeFieldContainer[Equality]
    bounds: Bounds
    shape: _containers.RepeatedScalarFieldContainer[int]
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    inequalities: _containers.RepeatedCompositeFieldContainer[Inequality]
    norm_limits: _containers.RepeatedCompositeFieldContainer[NormLimit]
    def __init__(self, terms: _Optional[_Iterable[_Union[Term, _Mapping]]] = ..., constraints: _Optional[_Iterable[_Union[Equality, _Mapping]]] = ..., bounds: _Optional[_Union[Bounds, _Mapping]] = ..., shape: _Optional[_Iterable[int]] = ..., blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., inequalities: _Optional[_Iterable[_Union[Inequality, _Mapping]]] = ..., norm_limits: _Optional[_Iterable[_Union[NormLimit, _Mapping]]] = ...) -> None: ...

class NamedArray(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: _array_pb2.Array
    def __init__(self, name: _Optional[str] = ..., value: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...

class Parameters(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedCompositeFieldContainer[NamedArray]
    def __init__(self, values: _Optional[_Iterable[_Union[NamedArray, _Mapping]]] = ...) -> None: ...

class Datum(_message.Message):
    __slots__ = ("name", "array", "operator")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    name: str
    array: _array_pb2.Array
    operator: _operator_pb2.Operator
    def __init__(self, name: _Optional[str] = ..., array: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., operator: _Optional[_Union[_operator_pb2.Operator, _Mapping]] = ...) -> None: ...

class Callback(_message.Message):
    __slots__ = ("has_jacobian",)
    HAS_JACOBIAN_FIELD_NUMBER: _ClassVar[int]
    has_jacobian: bool
    def __init__(self, has_jacobian: bool = ...) -> None: ...

class NonlinearProblem(_message.Message):
    __slots__ = ("formula", "callback", "start", "start_array", "data", "sparsity", "terms", "constraints", "bounds", "loss", "loss_scale", "region")
    FORMULA_FIELD_NUMBER: _ClassVar[int]
    CALLBACK_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    START_ARRAY_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SPARSITY_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINTS_FIELD_NUMBER: _ClassVar[int]
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    LOSS_SCALE_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    formula: str
    callback: Callback
    start: Parameters
    start_array: _array_pb2.Array
    data: _containers.RepeatedCompositeFieldContainer[Datum]
    sparsity: _array_pb2.SparseMatrix
    terms: _containers.RepeatedCompositeFieldContainer[Term]
    constraints: _containers.RepeatedCompositeFieldContainer[Equality]
    bounds: Bounds
    loss: str
    loss_scale: float
    region: Bounds
    def __init__(self, formula: _Optional[str] = ..., callback: _Optional[_Union[Callback, _Mapping]] = ..., start: _Optional[_Union[Parameters, _Mapping]] = ..., start_array: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., data: _Optional[_Iterable[_Union[Datum, _Mapping]]] = ..., sparsity: _Optional[_Union[_array_pb2.SparseMatrix, _Mapping]] = ..., terms: _Optional[_Iterable[_Union[Term, _Mapping]]] = ..., constraints: _Optional[_Iterable[_Union[Equality, _Mapping]]] = ..., bounds: _Optional[_Union[Bounds, _Mapping]] = ..., loss: _Optional[str] = ..., loss_scale: _Optional[float] = ..., region: _Optional[_Union[Bounds, _Mapping]] = ...) -> None: ...
