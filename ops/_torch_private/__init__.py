"""The ops' uses of torch's private API, and workarounds for one of its versions, each with its reason.

Modules of torch that load Dynamo or sympy are imported where they are used, which is only while something is traced.
"""
