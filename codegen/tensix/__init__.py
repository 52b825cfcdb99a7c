"""Machine code for Tenstorrent's Wormhole: RV32IM for a core's five processors, with Tensix instructions inside."""
