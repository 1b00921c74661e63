"""Ways to run the decoder, behind one interface."""
