"""FP32 products that keep their digits, although TensorRT-RTX multiplies them in TF32.

It does that even with its TF32 flag cleared. TF32 keeps 11 bits of each factor. So each factor is
cut into a head of 8 bits, which TF32 holds exactly, and a tail. Then

    x * w = tail(x) * head(w) + x * tail(w) + head(x) * head(w)

and only the two small terms are rounded. The node stays one product, with three times the terms in
each sum. As three convolutions and their sum, RTX 1.6.1 gives results that change between calls.
"""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from engine_cache.graph.names import NameMaker, name_nodes
from engine_cache.graph.opsets import upgrade
from engine_cache.graph.precision.half_operators import kind
from engine_cache.graph.surgery import Inserter, origin
from engine_cache.graph.types import infer_types, opset

_FIRST_WITH_BFLOAT16 = 13
_MOVES = ("Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze")
_OPEN = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
# These multiply values that are no input of the node.
_CLOSED = ("Attention", "GRU", "LSTM", "RNN", "STFT")


def unround_products(model: ir.Model) -> bool:
    """Edit in place, and say whether there was any product that can be mended."""
    name_nodes(upgrade(model, 0))
    infer_types(model)
    if not _rounded(model):
        return False
    if opset(model) < _FIRST_WITH_BFLOAT16:
        infer_types(upgrade(model, _FIRST_WITH_BFLOAT16))
    new_name = NameMaker(model)
    for node, (x_axis, w_axis) in _rounded(model).items():
        add, (x, w) = Inserter(node, new_name), filter(None, node.inputs[:2])
        (x_head, x_tail), (w_head, w_tail) = _cut(x, add), _cut(w, add)
        is_grouped = node.attributes.get_int("group", 1) > 1
        node.replace_input_with(0, _joined((x_tail, x, x_head), x_axis, is_grouped, add))
        node.replace_input_with(1, _joined((w_head, w_tail, w_head), w_axis, is_grouped, add))
    return True


def always_rounded(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Return those whose FP32 products can't be mended. Their values must have types."""
    return [
        node
        for node in nodes
        if (kind(node) in _CLOSED or (kind(node) == "Einsum" and len(node.inputs) > 2))
        and _is_float(node.inputs[0])
    ]


def _rounded(model: ir.Model) -> dict[ir.Node, tuple[int, int]]:
    return {
        node: axes
        for node in model.graph.all_nodes()
        if kind(node) in _OPEN
        and len(node.inputs) > 1
        and any(map(_is_float, node.inputs[:2]))
        and not any(map(_is_quantized, node.inputs[:2]))
        and (axes := _summed_axes(node))
    }


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def _is_quantized(value: ir.Value | None) -> bool:
    source = origin(value, _MOVES).producer() if value else None
    return source is not None and source.op_type == "DequantizeLinear"


def _summed_axes(node: ir.Node) -> tuple[int, int] | None:
    """Return an axis of each factor along which the product adds up its terms."""
    if node.op_type == "Einsum":
        return _summed_in(node.attributes.get_string("equation", "").replace(" ", ""))
    if node.op_type == "Gemm":
        return 1 - node.attributes.get_int("transA", 0), node.attributes.get_int("transB", 0)
    if node.op_type == "MatMul":
        shape = node.inputs[1].shape if node.inputs[1] else None
        return -1, (0 if shape is not None and len(shape) == 1 else -2)
    return 1, int(node.op_type == "Conv")


def _summed_in(equation: str) -> tuple[int, int] | None:
    factors, _, result = equation.partition("->")
    if len(terms := factors.split(",")) != 2:
        return None
    for label in filter(str.isalpha, terms[0]):
        if label not in result and [term.count(label) for term in terms] == [1, 1]:
            first, second = (_axis_of(label, term) for term in terms)
            return first, second
    return None


def _axis_of(label: str, term: str) -> int:
    place = term.index(label)
    return place - len(term) if "." in term[:place] else place


def _cut(value: ir.Value, add: Inserter) -> tuple[ir.Value, ir.Value]:
    short = add.value("Cast", value, to=ir.DataType.BFLOAT16)
    head = add.value("Cast", short, to=ir.DataType.FLOAT)
    return head, add.value("Sub", value, head)


def _joined(parts: Sequence[ir.Value], axis: int, is_grouped: bool, add: Inserter) -> ir.Value:
    """In a grouped convolution, a channel's three parts must be neighbours to stay in its group."""
    joined = add.value("Concat", *parts, axis=axis)
    if not is_grouped:
        return joined
    new_axis = add.constant([axis + 1], "int64")
    columns = [add.value("Unsqueeze", part, new_axis) for part in parts]
    stacked = add.value("Concat", *columns, axis=axis + 1)
    return add.value("Reshape", stacked, add.value("Shape", joined))
