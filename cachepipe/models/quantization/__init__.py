"""Quantised students. The schemes are listed in `config/schemes.py`.

rounding.py   rounds a tensor to a scheme's codes, and packs them
choosing.py   chooses each matrix's scheme from the settings
layers.py     makes a model's layers round their weights and inputs, and calibrates them
packed.py     writes and reads the codes in the layout of compressed-tensors
saving.py     saves a quantised model's folder
"""
