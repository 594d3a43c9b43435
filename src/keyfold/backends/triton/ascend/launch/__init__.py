"""Host code: turns a plan into a recipe of launches."""
