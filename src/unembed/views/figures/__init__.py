"""Figures for papers and slides, drawn by Matplotlib, which is imported only when a figure is asked for."""
