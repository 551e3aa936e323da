"""Measures what serving costs: the same greedy answer from `moraine run`, and from the server, whole and streamed.

    MORAINE=build/moraine python3 tests/server/overhead.py [MODEL] [HARDWARE OPTIONS]

`run` starts cold each time, so the rates to compare most closely are the server's two, which alternate: an answer that
is not streamed wakes no other thread until its end. The client's rate counts from its first token to its last.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time

import running
from running import CHAT, Server, events, text_of, user

PROMPT, TOKENS, RUNS = "Count from 1 to 120.", 400, 7
SAME = ("--think", "off", "--temperature", "0", "--presence-penalty", "0", "--max-new", str(TOKENS), *sys.argv[1:])


def main():
    running.TIMEOUT = 900
    body = {"messages": [user(PROMPT)]}
    rates = {"whole": [], "streamed": [], "streamed, at the client": []}
    with contextlib.closing(Server(*SAME)) as server:
        server.wait_until_ready().ok(CHAT, body)
        for _ in range(RUNS):
            rates["whole"].append(server.ok(CHAT, body)["timings"]["predicted_per_second"])
            with contextlib.closing(server.send(CHAT, body | {"stream": True})) as connection:
                stamped = [(time.perf_counter(), event) for event in events(connection.getresponse())]
            end, timings = stamped[-1][0], stamped[-1][1]["timings"]
            start = next((stamp for stamp, event in stamped if text_of(CHAT, event)), stamped[0][0])
            rates["streamed"].append(timings["predicted_per_second"])
            rates["streamed, at the client"].append((timings["predicted_n"] - 1) / (end - start))
        command = [os.environ["MORAINE"], "run", "--json", "-p", PROMPT, *SAME]
        server.process.terminate()
        server.process.wait()
        environment = os.environ | {"MORAINE_HOME": server.folder.name}  # with what the server has learnt
        report = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    rates["moraine run"] = [report["timings"]["predicted_per_second"]]
    print(f"{timings['predicted_n']} tokens, medians of {RUNS}")
    for name, values in rates.items():
        rate = statistics.median(values)
        print(f"{name:24} {rate:8.1f} tokens/s {rate / statistics.median(rates['whole']) - 1:+7.1%}")


if __name__ == "__main__":
    main()
