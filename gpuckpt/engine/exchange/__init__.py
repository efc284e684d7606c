"""Ranks read a share each of what they all need, and send one another the rest.

    needs --> schedule --> parcels --> rounds
    who takes what   who reads it, when   what goes to whom   read, swap, place

Every rank works out the first three from the same tables, so they agree without more talk.
"""
