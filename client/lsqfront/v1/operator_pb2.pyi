from lsqfront.v1 import array_pb2 as _array_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Operator(_message.Message):
    __slots__ = ("matrix", "identity", "diagonal", "scaled", "product", "stack", "grid_differences", "differences", "convolution", "rays", "dynamics", "outputs", "channels", "lags")
    MATRIX_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    DIAGONAL_FIELD_NUMBER: _ClassVar[int]
    SCALED_FIELD_NUMBER: _ClassVar[int]
    PRODUCT_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    GRID_DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    CONVOLUTION_FIELD_NUMBER: _ClassVar[int]
    RAYS_FIELD_NUMBER: _ClassVar[int]
    DYNAMICS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    LAGS_FIELD_NUMBER: _ClassVar[int]
    matrix: Matrix
    identity: Identity
    diagonal: Diagonal
    scaled: Scaled
    product: Product
    stack: Stack
    grid_differences: GridDifferences
    differences: Differences
    convolution: Convolution
    rays: Rays
    dynamics: Dynamics
    outputs: Outputs
    channels: Channels
    lags: Lags
    def __init__(self, matrix: _Optional[_Union[Matrix, _Mapping]] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., diagonal: _Optional[_Union[Diagonal, _Mapping]] = ..., scaled: _Optional[_Union[Scaled, _Mapping]] = ..., product: _Optional[_Union[Product, _Mapping]] = ..., stack: _Optional[_Union[Stack, _Mapping]] = ..., grid_differences: _Optional[_Union[GridDifferences, _Mapping]] = ..., differences: _Optional[_Union[Differences, _Mapping]] = ..., convolution: _Optional[_Union[Convolution, _Mapping]] = ..., rays: _Optional[_Union[Rays, _Mapping]] = ..., dynamics: _Optional[_Union[Dynamics, _Mapping]] = ..., outputs: _Optional[_Union[Outputs, _Mapping]] = ..., channels: _Optional[_Union[Channels, _Mapping]] = ..., lags: _Optional[_Union[Lags, _Mapping]] = ...) -> None: ...

class Matrix(_message.Message):
    __slots__ = ("dense", "sparse")
    DENSE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    dense: _array_pb2.Array
    sparse: _array_pb2.SparseMatrix
    def __init__(self, dense: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., sparse: _Optional[_Union[_array_pb2.SparseMatrix, _Mapping]] = ...) -> None: ...

class Identity(_message.Message):
    __slots__ = ("size",)
    SIZE_FIELD_NUMBER: _ClassVar[int]
    size: int
    def __init__(self, size: _Optional[int] = ...) -> None: ...

class Diagonal(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _array_pb2.Array
    def __init__(self, values: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...

class Scaled(_message.Message):
    __slots__ = ("operator", "factor")
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    FACTOR_FIELD_NUMBER: _ClassVar[int]
    operator: Operator
    factor: float
    def __init__(self, operator: _Optional[_Union[Operator, _Mapping]] = ..., factor: _Optional[float] = ...) -> None: ...

class Product(_message.Message):
    __slots__ = ("left", "right")
    LEFT_FIELD_NUMBER: _ClassVar[int]
    RIGHT_FIELD_NUMBER: _ClassVar[int]
    left: Operator
    right: Operator
    def __init__(self, left: _Optional[_Union[Operator, _Mapping]] = ..., right: _Optional[_Union[Operator, _Mapping]] = ...) -> None: ...

class Stack(_message.Message):
    __slots__ = ("operators",)
    OPERATORS_FIELD_NUMBER: _ClassVar[int]
    operators: _containers.RepeatedCompositeFieldContainer[Operator]
    def __init__(self, operators: _Optional[_Iterable[_Union[Operator, _Mapping]]] = ...) -> None: ...

class GridDifferences(_message.Message):
    __slots__ = ("grid", "diagonals", "spacing")
    GRID_FIELD_NUMBER: _ClassVar[int]
    DIAGONALS_FIELD_NUMBER: _ClassVar[int]
    SPACING_FIELD_NUMBER: _ClassVar[int]
    grid: _containers.RepeatedScalarFieldContainer[int]
    diagonals: bool
    spacing: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, grid: _Optional[_Iterable[int]] = ..., diagonals: bool = ..., spacing: _Optional[_Iterable[float]] = ...) -> None: ...

class Differences(_message.Message):
    __slots__ = ("size", "order", "positions")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    size: int
    order: int
    positions: _array_pb2.Array
    def __init__(self, size: _Optional[int] = ..., order: _Optional[int] = ..., positions: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...

class Convolution(_message.Message):
    __slots__ = ("grid", "kernel", "boundary")
    GRID_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    BOUNDARY_FIELD_NUMBER: _ClassVar[int]
    grid: _containers.RepeatedScalarFieldContainer[int]
    kernel: _array_pb2.Array
    boundary: str
    def __init__(self, grid: _Optional[_Iterable[int]] = ..., kernel: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., boundary: _Optional[str] = ...) -> None: ...

class Rays(_message.Message):
    __slots__ = ("grid", "starts", "ends")
    GRID_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    grid: _containers.RepeatedScalarFieldContainer[int]
    starts: _array_pb2.Array
    ends: _array_pb2.Array
    def __init__(self, grid: _Optional[_Iterable[int]] = ..., starts: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., ends: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...

class Dynamics(_message.Message):
    __slots__ = ("a", "b", "steps", "groups")
    A_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    a: _array_pb2.Array
    b: _array_pb2.Array
    steps: int
    groups: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, a: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., b: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., steps: _Optional[int] = ..., groups: _Optional[_Iterable[int]] = ...) -> None: ...

class Outputs(_message.Message):
    __slots__ = ("c", "steps", "groups", "inputs", "source", "times")
    C_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    c: _array_pb2.Array
    steps: int
    groups: _containers.RepeatedScalarFieldContainer[int]
    inputs: int
    source: str
    times: _array_pb2.Array
    def __init__(self, c: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., steps: _Optional[int] = ..., groups: _Optional[_Iterable[int]] = ..., inputs: _Optional[int] = ..., source: _Optional[str] = ..., times: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...

class Channels(_message.Message):
    __slots__ = ("operator", "count")
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    operator: Operator
    count: int
    def __init__(self, operator: _Optional[_Union[Operator, _Mapping]] = ..., count: _Optional[int] = ...) -> None: ...

class Lags(_message.Message):
    __slots__ = ("series", "window")
    SERIES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    series: _array_pb2.Array
    window: int
    def __init__(self, series: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., window: _Optional[int] = ...) -> None: ...
