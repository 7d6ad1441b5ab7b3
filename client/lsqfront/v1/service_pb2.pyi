from lsqfront.v1 import array_pb2 as _array_pb2
from lsqfront.v1 import problem_pb2 as _problem_pb2
from lsqfront.v1 import solution_pb2 as _solution_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Options(_message.Message):
    __slots__ = ("tol", "method", "x0", "null_space", "standard_errors", "covariance", "linearisation", "max_iterations", "starts", "first_start", "seed", "time_limit")
    TOL_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    X0_FIELD_NUMBER: _ClassVar[int]
    NULL_SPACE_FIELD_NUMBER: _ClassVar[int]
    STANDARD_ERRORS_FIELD_NUMBER: _ClassVar[int]
    COVARIANCE_FIELD_NUMBER: _ClassVar[int]
    LINEARISATION_FIELD_NUMBER: _ClassVar[int]
    MAX_ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    FIRST_START_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TIME_LIMIT_FIELD_NUMBER: _ClassVar[int]
    tol: float
    method: str
    x0: _array_pb2.Array
    null_space: bool
    standard_errors: bool
    covariance: _array_pb2.Array
    linearisation: str
    max_iterations: int
    starts: int
    first_start: int
    seed: int
    time_limit: float
    def __init__(self, tol: _Optional[float] = ..., method: _Optional[str] = ..., x0: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., null_space: bool = ..., standard_errors: bool = ..., covariance: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., linearisation: _Optional[str] = ..., max_iterations: _Optional[int] = ..., starts: _Optional[int] = ..., first_start: _Optional[int] = ..., seed: _Optional[int] = ..., time_limit: _Optional[float] = ...) -> None: ...

class Delivery(_message.Message):
    __slots__ = ("raw_bytes", "progress")
    RAW_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    raw_bytes: bool
    progress: bool
    def __init__(self, raw_bytes: bool = ..., progress: bool = ...) -> None: ...

class SolveRequest(_message.Message):
    __slots__ = ("problem", "nonlinear_problem", "options", "delivery", "weights")
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    NONLINEAR_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    problem: _problem_pb2.Problem
    nonlinear_problem: _problem_pb2.NonlinearProblem
    options: Options
    delivery: Delivery
    weights: _containers.ScalarMap[str, float]
    def __init__(self, problem: _Optional[_Union[_problem_pb2.Problem, _Mapping]] = ..., nonlinear_problem: _Optional[_Union[_problem_pb2.NonlinearProblem, _Mapping]] = ..., options: _Optional[_Union[Options, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ..., weights: _Optional[_Mapping[str, float]] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("problem", "nonlinear_problem", "options", "delivery", "weights", "sweep")
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    NONLINEAR_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    problem: _problem_pb2.Problem
    nonlinear_problem: _problem_pb2.NonlinearProblem
    options: Options
    delivery: Delivery
    weights: _containers.ScalarMap[str, float]
    sweep: bool
    def __init__(self, problem: _Optional[_Union[_problem_pb2.Problem, _Mapping]] = ..., nonlinear_problem: _Optional[_Union[_problem_pb2.NonlinearProblem, _Mapping]] = ..., options: _Optional[_Union[Options, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ..., weights: _Optional[_Mapping[str, float]] = ..., sweep: bool = ...) -> None: ...

class Axis(_message.Message):
    __slots__ = ("term", "weights")
    TERM_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    term: str
    weights: _array_pb2.Array
    def __init__(self, term: _Optional[str] = ..., weights: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...

class SweepRequest(_message.Message):
    __slots__ = ("problem", "nonlinear_problem", "options", "delivery", "axes", "fixed", "solutions", "delivered")
    class FixedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    NONLINEAR_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    FIXED_FIELD_NUMBER: _ClassVar[int]
    SOLUTIONS_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    problem: _problem_pb2.Problem
    nonlinear_problem: _problem_pb2.NonlinearProblem
    options: Options
    delivery: Delivery
    axes: _containers.RepeatedCompositeFieldContainer[Axis]
    fixed: _containers.ScalarMap[str, float]
    solutions: bool
    delivered: _array_pb2.Array
    def __init__(self, problem: _Optional[_Union[_problem_pb2.Problem, _Mapping]] = ..., nonlinear_problem: _Optional[_Union[_problem_pb2.NonlinearProblem, _Mapping]] = ..., options: _Optional[_Union[Options, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ..., axes: _Optional[_Iterable[_Union[Axis, _Mapping]]] = ..., fixed: _Optional[_Mapping[str, float]] = ..., solutions: bool = ..., delivered: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...

class Auto(_message.Message):
    __slots__ = ("sigma", "fit", "per_column")
    SIGMA_FIELD_NUMBER: _ClassVar[int]
    FIT_FIELD_NUMBER: _ClassVar[int]
    PER_COLUMN_FIELD_NUMBER: _ClassVar[int]
    sigma: float
    fit: str
    per_column: bool
    def __init__(self, sigma: _Optional[float] = ..., fit: _Optional[str] = ..., per_column: bool = ...) -> None: ...

class Knee(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GCV(_message.Message):
    __slots__ = ("fit", "seed")
    FIT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    fit: str
    seed: int
    def __init__(self, fit: _Optional[str] = ..., seed: _Optional[int] = ...) -> None: ...

class Discrepancy(_message.Message):
    __slots__ = ("sigma", "fit")
    SIGMA_FIELD_NUMBER: _ClassVar[int]
    FIT_FIELD_NUMBER: _ClassVar[int]
    sigma: float
    fit: str
    def __init__(self, sigma: _Optional[float] = ..., fit: _Optional[str] = ...) -> None: ...

class Budget(_message.Message):
    __slots__ = ("term", "at_most")
    TERM_FIELD_NUMBER: _ClassVar[int]
    AT_MOST_FIELD_NUMBER: _ClassVar[int]
    term: str
    at_most: float
    def __init__(self, term: _Optional[str] = ..., at_most: _Optional[float] = ...) -> None: ...

class ChooseRequest(_message.Message):
    __slots__ = ("problem", "nonlinear_problem", "options", "delivery", "term", "fixed", "knee", "gcv", "discrepancy", "budget", "auto")
    class FixedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    NONLINEAR_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    FIXED_FIELD_NUMBER: _ClassVar[int]
    KNEE_FIELD_NUMBER: _ClassVar[int]
    GCV_FIELD_NUMBER: _ClassVar[int]
    DISCREPANCY_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    AUTO_FIELD_NUMBER: _ClassVar[int]
    problem: _problem_pb2.Problem
    nonlinear_problem: _problem_pb2.NonlinearProblem
    options: Options
    delivery: Delivery
    term: str
    fixed: _containers.ScalarMap[str, float]
    knee: Knee
    gcv: GCV
    discrepancy: Discrepancy
    budget: Budget
    auto: Auto
    def __init__(self, problem: _Optional[_Union[_problem_pb2.Problem, _Mapping]] = ..., nonlinear_problem: _Optional[_Union[_problem_pb2.NonlinearProblem, _Mapping]] = ..., options: _Optional[_Union[Options, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ..., term: _Optional[str] = ..., fixed: _Optional[_Mapping[str, float]] = ..., knee: _Optional[_Union[Knee, _Mapping]] = ..., gcv: _Optional[_Union[GCV, _Mapping]] = ..., discrepancy: _Optional[_Union[Discrepancy, _Mapping]] = ..., budget: _Optional[_Union[Budget, _Mapping]] = ..., auto: _Optional[_Union[Auto, _Mapping]] = ...) -> None: ...

class Evaluate(_message.Message):
    __slots__ = ("points", "jacobian", "probe")
    POINTS_FIELD_NUMBER: _ClassVar[int]
    JACOBIAN_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    points: _array_pb2.Array
    jacobian: bool
    probe: bool
    def __init__(self, points: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., jacobian: bool = ..., probe: bool = ...) -> None: ...

class Evaluation(_message.Message):
    __slots__ = ("dense", "sparse")
    DENSE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    dense: _array_pb2.Array
    sparse: _array_pb2.SparseMatrix
    def __init__(self, dense: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., sparse: _Optional[_Union[_array_pb2.SparseMatrix, _Mapping]] = ...) -> None: ...

class ExchangeRequest(_message.Message):
    __slots__ = ("solve", "sweep", "chunk", "choose", "evaluation")
    SOLVE_FIELD_NUMBER: _ClassVar[int]
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    CHOOSE_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    solve: SolveRequest
    sweep: SweepRequest
    chunk: _array_pb2.Chunk
    choose: ChooseRequest
    evaluation: Evaluation
    def __init__(self, solve: _Optional[_Union[SolveRequest, _Mapping]] = ..., sweep: _Optional[_Union[SweepRequest, _Mapping]] = ..., chunk: _Optional[_Union[_array_pb2.Chunk, _Mapping]] = ..., choose: _Optional[_Union[ChooseRequest, _Mapping]] = ..., evaluation: _Optional[_Union[Evaluation, _Mapping]] = ...) -> None: ...

class SolveResponse(_message.Message):
    __slots__ = ("solution", "progress", "chunk")
    SOLUTION_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    solution: _solution_pb2.Solution
    progress: _solution_pb2.Progress
    chunk: _array_pb2.Chunk
    def __init__(self, solution: _Optional[_Union[_solution_pb2.Solution, _Mapping]] = ..., progress: _Optional[_Union[_solution_pb2.Progress, _Mapping]] = ..., chunk: _Optional[_Union[_array_pb2.Chunk, _Mapping]] = ...) -> None: ...

class SolveOnceRequest(_message.Message):
    __slots__ = ("solve",)
    SOLVE_FIELD_NUMBER: _ClassVar[int]
    solve: SolveRequest
    def __init__(self, solve: _Optional[_Union[SolveRequest, _Mapping]] = ...) -> None: ...

class SolveOnceResponse(_message.Message):
    __slots__ = ("solution", "chunks")
    SOLUTION_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    solution: _solution_pb2.Solution
    chunks: _containers.RepeatedCompositeFieldContainer[_array_pb2.Chunk]
    def __init__(self, solution: _Optional[_Union[_solution_pb2.Solution, _Mapping]] = ..., chunks: _Optional[_Iterable[_Union[_array_pb2.Chunk, _Mapping]]] = ...) -> None: ...

class SweepResponse(_message.Message):
    __slots__ = ("solution", "progress", "chunk")
    SOLUTION_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    solution: _solution_pb2.Solution
    progress: _solution_pb2.Progress
    chunk: _array_pb2.Chunk
    def __init__(self, solution: _Optional[_Union[_solution_pb2.Solution, _Mapping]] = ..., progress: _Optional[_Union[_solution_pb2.Progress, _Mapping]] = ..., chunk: _Optional[_Union[_array_pb2.Chunk, _Mapping]] = ...) -> None: ...

class ChooseResponse(_message.Message):
    __slots__ = ("solution", "progress", "chunk")
    SOLUTION_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    solution: _solution_pb2.Solution
    progress: _solution_pb2.Progress
    chunk: _array_pb2.Chunk
    def __init__(self, solution: _Optional[_Union[_solution_pb2.Solution, _Mapping]] = ..., progress: _Optional[_Union[_solution_pb2.Progress, _Mapping]] = ..., chunk: _Optional[_Union[_array_pb2.Chunk, _Mapping]] = ...) -> None: ...

class ExplainResponse(_message.Message):
    __slots__ = ("progress", "explanation")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    progress: _solution_pb2.Progress
    explanation: _solution_pb2.Explanation
    def __init__(self, progress: _Optional[_Union[_solution_pb2.Progress, _Mapping]] = ..., explanation: _Optional[_Union[_solution_pb2.Explanation, _Mapping]] = ...) -> None: ...

class ExchangeResponse(_message.Message):
    __slots__ = ("solution", "progress", "chunk", "evaluate")
    SOLUTION_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    solution: _solution_pb2.Solution
    progress: _solution_pb2.Progress
    chunk: _array_pb2.Chunk
    evaluate: Evaluate
    def __init__(self, solution: _Optional[_Union[_solution_pb2.Solution, _Mapping]] = ..., progress: _Optional[_Union[_solution_pb2.Progress, _Mapping]] = ..., chunk: _Optional[_Union[_array_pb2.Chunk, _Mapping]] = ..., evaluate: _Optional[_Union[Evaluate, _Mapping]] = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("chunk",)
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: _array_pb2.Chunk
    def __init__(self, chunk: _Optional[_Union[_array_pb2.Chunk, _Mapping]] = ...) -> None: ...

class UploadResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FindMissingRequest(_message.Message):
    __slots__ = ("handles",)
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    handles: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, handles: _Optional[_Iterable[str]] = ...) -> None: ...

class FindMissingResponse(_message.Message):
    __slots__ = ("handles",)
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    handles: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, handles: _Optional[_Iterable[str]] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("id", "owner", "kind", "state", "unknowns", "data_bytes", "age", "worked", "points_done", "points", "progress")
    ID_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    UNKNOWNS_FIELD_NUMBER: _ClassVar[int]
    DATA_BYTES_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    WORKED_FIELD_NUMBER: _ClassVar[int]
    POINTS_DONE_FIELD_NUMBER: _ClassVar[int]
    POINTS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    id: str
    owner: str
    kind: str
    state: str
    unknowns: int
    data_bytes: int
    age: float
    worked: float
    points_done: int
    points: int
    progress: _solution_pb2.Progress
    def __init__(self, id: _Optional[str] = ..., owner: _Optional[str] = ..., kind: _Optional[str] = ..., state: _Optional[str] = ..., unknowns: _Optional[int] = ..., data_bytes: _Optional[int] = ..., age: _Optional[float] = ..., worked: _Optional[float] = ..., points_done: _Optional[int] = ..., points: _Optional[int] = ..., progress: _Optional[_Union[_solution_pb2.Progress, _Mapping]] = ...) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListJobsResponse(_message.Message):
    __slots__ = ("jobs",)
    JOBS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[Job]
    def __init__(self, jobs: _Optional[_Iterable[_Union[Job, _Mapping]]] = ...) -> None: ...

class CancelJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class CancelJobResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
