"""The stock layers, one file for each family. `distnn.nn` exports them."""
