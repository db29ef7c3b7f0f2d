"""The plans of one pool, by key. When there are too many, the one that was used longest ago goes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, TypeVar

T = TypeVar("T")

# Reached only where shapes keep changing.
_MOST_PLANS = 8192


class PlanCache(OrderedDict[Hashable, Any]):
    def find(self, key: Hashable) -> Any:
        try:
            self.move_to_end(key)
            return self[key]
        except KeyError:
            return None

    def add(self, key: Hashable, plan: T) -> T:
        self[key] = plan
        if len(self) > _MOST_PLANS:
            self.popitem(last=False)
        return plan
