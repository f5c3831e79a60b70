/* Keeps BBR off the connections that carry gradients and weights across a local network.
 *
 * BBR sizes a connection's window by the least round trip that it has seen, and every ten seconds
 * it shrinks the window to four packets for 200 ms. In a step, each host's connections all send at
 * once and queue behind one another, so a round trip takes a hundred times that least one. A
 * connection with four packets then all but stops, and the step waits for its slowest connection.
 * With a dozen connections, that happens in most steps. */
#pragma once

/* Moves this process's TCP connections to `peer`, as gRPC names it, from BBR to CUBIC, or to Reno
 * if only that is allowed. It leaves alone any other congestion control, and a distant peer, for
 * which BBR's indifference to random loss may be why the host uses it. Nothing here can fail. */
void congestion_avoid_bbr(const char *peer);
