/** The last minutes' throughput and memory. plotly is loaded when the first chart is drawn. */

import type { Data, Layout } from 'plotly.js-basic-dist-min';
import React, { useEffect, useRef, useState } from 'react';

import { Point } from './api';
import * as format from './format';
import { Section } from './parts';

const HEIGHT = 72;
const DRAWING_SHARE = 0.003;
const MOST_CREDIT_MS = 120;

/** Drawing costs more than all else in the panel. After a lively start, it gets a fixed share of the time. */
class Budget {
  private _credit = MOST_CREDIT_MS;
  private _counted = performance.now();

  get allows(): boolean {
    const now = performance.now();
    this._credit = Math.min(MOST_CREDIT_MS, this._credit + DRAWING_SHARE * (now - this._counted));
    this._counted = now;
    return this._credit > 0;
  }

  refill(): void {
    this._credit = Math.max(this._credit, MOST_CREDIT_MS / 2);
  }

  async spend(work: () => Promise<unknown>): Promise<void> {
    const started = performance.now();
    await work();
    this._credit -= Math.min(MOST_CREDIT_MS / 3, performance.now() - started);
  }
}

const budget = new Budget();

export interface Figure {
  read(point: Point): number | null;
  unit: '/s' | 'B';
}

function draw(node: HTMLElement, history: Point[], figure: Figure): [Data[], Partial<Layout>] {
  const style = getComputedStyle(node);
  const colour = (name: string) => style.getPropertyValue(name).trim();
  const now = history[history.length - 1]?.time ?? 0;
  const span = Math.max(30, now - (history[0]?.time ?? now));
  const values = history.map(point => figure.read(point));
  const step = span > 150 ? 120 : span > 80 ? 60 : span > 40 ? 30 : 15;
  const ticks = [0, 1, 2, 3].map(n => -(now % step) - n * step).filter(x => x > -0.9 * span && x < -0.12 * span);
  const clock = new Intl.DateTimeFormat(undefined, { timeStyle: step < 60 ? 'medium' : 'short', hourCycle: 'h23' });
  const exact = new Intl.DateTimeFormat(undefined, { timeStyle: 'medium', hourCycle: 'h23' });
  const trace: Data = {
    type: 'scatter',
    mode: values.some((value, n) => n > 0 && value !== null && values[n - 1] !== null) ? 'lines' : 'markers',
    cliponaxis: false,
    marker: { color: colour('--pm-accent'), size: 5 },
    x: history.map(point => point.time - now),
    y: values,
    line: { color: colour('--pm-accent'), width: 1.5 },
    fill: 'tozeroy',
    fillcolor: colour('--pm-accent-wash'),
    text: history.map(point => exact.format(1000 * point.time)),
    hovertemplate: `%{y:.3~s}${figure.unit} at %{text}<extra></extra>`
  };
  const tickformat = values.some(value => (value ?? 0) >= 10) ? '~s' : '~r';
  const axis = { fixedrange: true, zeroline: false, gridcolor: colour('--pm-grid') };
  const layout: Partial<Layout> = {
    width: node.clientWidth,
    height: HEIGHT,
    margin: { l: 34, r: 2, t: 4, b: 16 },
    paper_bgcolor: 'transparent',
    plot_bgcolor: 'transparent',
    font: { family: style.fontFamily, size: 10, color: style.color },
    hovermode: 'closest',
    hoverdistance: -1,
    xaxis: {
      ...axis,
      showgrid: false,
      range: [-span, 0],
      tickvals: ticks,
      ticktext: ticks.map(tick => clock.format(1000 * Math.round(now + tick)))
    },
    yaxis: { ...axis, range: [0, 1.15 * Math.max(...values.map(value => value ?? 0)) || 1], nticks: 3, tickformat }
  };
  return [[trace], layout];
}

/** Without a `caption` it is headed by its last value. */
export function Chart(props: {
  title: string;
  history: Point[];
  figure: Figure;
  theme: string;
  caption?: string;
}): JSX.Element {
  const { title, history, figure, theme } = props;
  const node = useRef<HTMLDivElement>(null);
  const drawn = useRef({ time: 0, look: '' });
  const [width, setWidth] = useState(0);
  const last = history[history.length - 1];
  const value = last ? figure.read(last) : null;
  const bytes = figure.unit === 'B';

  useEffect(() => {
    const element = node.current!;
    const observer = new ResizeObserver(() => setWidth(element.clientWidth));
    observer.observe(element);
    return () => {
      observer.disconnect();
      void import('plotly.js-basic-dist-min').then(plotly => plotly.default.purge(element));
    };
  }, []);

  useEffect(() => {
    const [time, look] = [last?.time ?? 0, `${width} ${theme}`];
    const moves = history
      .slice(-20)
      .some(point => Math.abs((figure.read(point) ?? 0) - (value ?? 0)) > (value ?? 0) / 50);
    const due = time - drawn.current.time > (moves ? 0 : 30) && budget.allows;
    if (width && (due || look !== drawn.current.look)) {
      drawn.current = { time, look };
      void import('plotly.js-basic-dist-min').then(plotly => {
        const element = node.current;
        if (element) {
          const [data, layout] = draw(element, history, figure);
          void budget.spend(() => plotly.default.react(element, data, layout, { displayModeBar: false }));
        }
      });
    }
  });

  const text = props.caption ?? (bytes || value === null ? format.size(value) : format.rate(value));
  return (
    <figure className="pm-chart">
      <figcaption className="pm-line">
        <span className="pm-name">{title}</span>
        {text}
      </figcaption>
      <div ref={node} className="pm-quiet" style={{ height: HEIGHT }} role="img" aria-label={`${title}, now ${text}`} />
    </figure>
  );
}

export function Charts(props: { history: Point[]; theme: string; running: boolean }): JSX.Element | null {
  const { history, theme, running } = props;
  useEffect(() => budget.refill(), [running]);
  const charts: [string, Figure][] = [
    ['Throughput', { read: point => point.items_per_s, unit: '/s' }],
    ['Memory', { read: point => point.memory_bytes, unit: 'B' }],
    ['GPU memory', { read: point => point.gpu_memory_bytes, unit: 'B' }]
  ];
  const known = charts.filter(([, figure]) => history.some(point => figure.read(point) !== null));
  return known.length === 0 ? null : (
    <Section title="Last minutes">
      {known.map(([title, figure]) => (
        <Chart key={title} title={title} history={history} figure={figure} theme={theme} />
      ))}
    </Section>
  );
}
