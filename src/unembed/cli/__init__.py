"""The command line. Each command has a file, where it declares options, calls the API and hands the result to a view.

Whatever needs NumPy or Rich is imported inside the function that uses it, so that --help stays quick.
"""
