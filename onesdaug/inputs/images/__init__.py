"""One image: decoding it to upright sRGB, cutting its region, and resizing it for the graphs."""
