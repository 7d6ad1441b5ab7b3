"""One self-contained page for exploring a front, drawn by Plotly."""
