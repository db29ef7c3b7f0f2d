"""Results for ParaView: `series.py` is the user's side, and `vtk_files.py` writes the formats."""
