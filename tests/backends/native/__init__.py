"""The generated CPU kernels: their memory, their threads, their bits and their rules."""
