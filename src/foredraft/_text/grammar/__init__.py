"""Computes the masks of the tokens that a grammar allows, with llguidance, in other processes.

llguidance's work has no bound that can be known in advance. A long chain of references overflows
its stack, and a large multipleOf keeps it busy for minutes, when it compiles or at any later mask.
Neither can be caught or cancelled on a thread. So each sequence's grammar runs in a process of its
own, under limits on CPU time and memory that the kernel enforces:

    GrammarCompiler   checks a request's grammar before the request is queued
    GrammarMatcher    asks for one sequence's masks, and replaces a process that fails
    GrammarPool       keeps all the processes within one memory budget
    fork_server       builds the table of tokens once, and forks the processes, which share it
    mask_server       is what each of them runs
"""
