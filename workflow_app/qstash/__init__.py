"""Hosted QStash behind the seam. Only here do commands become its headers, and its JSON become replies."""
