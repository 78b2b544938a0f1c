"""All that differs by device. No other part of the library asks which one it is on."""
