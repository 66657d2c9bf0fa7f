/** Figures as short text. */

const UNKNOWN = '–';
const LONGEST_PATH = 20;
const LONGEST_URL = 44;
const whole = new Intl.NumberFormat(undefined, { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat(undefined, { notation: 'compact', maximumSignificantDigits: 3 });

export function count(value: number | null): string {
  return value === null ? UNKNOWN : whole.format(value);
}

export function shortCount(value: number | null): string {
  return value !== null && value >= 10_000 ? compact.format(value) : count(value);
}

export function percent(value: number | null): string {
  return value === null ? UNKNOWN : `${Math.round(value)}%`;
}

export function size(bytes: number | null): string {
  if (bytes === null) {
    return UNKNOWN;
  }
  return bytes < 999.5e6 ? `${Math.round(bytes / 1e6)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;
}

export function duration(seconds: number): string {
  const rounded = Math.round(seconds);
  if (rounded < 60) {
    return seconds < 9.95 ? `${seconds.toFixed(1)} s` : `${rounded} s`;
  }
  const minutes = Math.floor(rounded / 60);
  return minutes < 60 ? `${minutes} min ${rounded % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export function rate(perSecond: number): string {
  return perSecond >= 0.95 || perSecond === 0 ? `${compact.format(perSecond)}/s` : `1 per ${duration(1 / perSecond)}`;
}

/** A narrow row would cut off the end, which says the most. So a long path loses its folders, and a URL its middle. */
export function shortItem(item: string): string {
  if (item.includes('://')) {
    return item.length > LONGEST_URL ? `${item.slice(0, 20)}…${item.slice(20 - LONGEST_URL)}` : item;
  }
  return item.length > LONGEST_PATH ? item.replace(/^'[^'<> ]*([/\\][^'/\\]+\.\w+)'$/, "'…$1'") : item;
}

export function progress(done: number, total: number | null): string {
  return total === null ? `${count(done)} done` : `${count(done)} of ${count(total)}`;
}
