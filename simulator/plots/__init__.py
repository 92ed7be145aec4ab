"""Figures. Matplotlib is imported when one is drawn, and pyplot never: no window opens and no global state changes."""
