"""Procgen games behind one small interface, with episode counting and reward scaling."""
