from .matrix import ConvergenceWarning as ConvergenceWarning
from .matrix import Matrix as Matrix
from .matrix import Solution as Solution
from .matrix import bicgstab as bicgstab
from .matrix import cg as cg
from .matrix import distribute as distribute
