"""Hosted QStash as a broker. Only here do commands become its headers, and its JSON become replies."""
