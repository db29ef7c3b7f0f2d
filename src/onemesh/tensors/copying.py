"""`copy.deepcopy`, which keeps tensors that share a storage sharing its copy."""

import copy
from typing import Any

from onemesh.tensors.loans import Loan
from onemesh.tensors.storage import Node, Storage, View
from onemesh.tensors.tensor import Tensor, wrap
from onemesh.tensors.transfers import move


def deep_copy(tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
    if not tensor.is_leaf:
        raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy.")
    result = wrap(_copied(tensor._node, memo.setdefault(Storage, {}))).requires_grad_(tensor.requires_grad)
    memo[id(tensor)] = result
    source, target = tensor._node.storage, result._node.storage
    if source.value.spec.lent and not target.value.spec.lent:
        Loan(target, source.loan.layout, copy.deepcopy(source.loan.unit, memo))
    if tensor.grad is not None:
        result.grad = copy.deepcopy(tensor.grad, memo)
    result.__dict__.update(copy.deepcopy({k: v for k, v in tensor.__dict__.items() if k != "_node"}, memo))
    return result


def _copied(node: Node, copies: dict[Node, Node]) -> Node:
    chain = [node]  # a loop, since it may be longer than the recursion limit
    while isinstance(last := chain[-1], View) and last not in copies:
        chain.append(last.parent)
    for old in reversed(chain):
        if old in copies:
            continue
        if isinstance(old, View):
            copies[old] = View(copies[old.parent], old.recipe)
        else:
            copies[old] = Storage(move(old.value, old.value.spec.layout))
    return copies[node]
