from .matrix import Matrix as Matrix
from .matrix import distribute as distribute
from .solving import ConvergenceWarning as ConvergenceWarning
from .solving import Solution as Solution
from .solving import bicgstab as bicgstab
from .solving import cg as cg
from .solving import gmres as gmres
