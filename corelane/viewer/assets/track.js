// A value over time.

/** From lengths and values in turn. It is undefined after its end. */
class Track {
  constructor(numbers) {
    let clock = 0;
    this.ends = Float64Array.from({ length: numbers.length / 2 }, (_, n) => (clock += numbers[2 * n]));
    this.values = Int32Array.from(this.ends, (_, n) => numbers[2 * n + 1]);
  }

  indexAt(time) {
    let low = 0, high = this.ends.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.ends[middle] > time) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  at(time) {
    return this.values[this.indexAt(time)];
  }

  /** Calls visit(start, end, value) for each piece between two times, cut to them. */
  each(from, to, visit) {
    for (let n = this.indexAt(from), start = from; n < this.ends.length && start < to; start = this.ends[n++]) {
      visit(start, Math.min(this.ends[n], to), this.values[n]);
    }
  }
}
