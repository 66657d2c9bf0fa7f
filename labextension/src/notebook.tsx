/** The switch for the whole notebook, and the report on its slow cells. */

import React from 'react';

import { SlowCell, Snapshot } from './api';
import * as format from './format';
import { MonitorModel } from './model';
import { Prose } from './parts';

function Cell({ cell }: { cell: SlowCell }): JSX.Element {
  const figures = [`${format.percent(100 * cell.share)} in workers`];
  if (cell.saved_seconds >= 0.05) {
    figures.push(`saved ${format.duration(cell.saved_seconds)}`);
  }
  return (
    <li className="pm-cell">
      <div className="pm-line">
        <span className="pm-name" title={cell.start}>
          {cell.name} <code className="pm-quiet">{cell.start}</code>
        </span>
        {format.duration(cell.seconds)}
      </div>
      <div className="pm-quiet">{figures.join(' · ')}</div>
      {cell.cause && (
        <div className="pm-quiet">
          <Prose text={`${cell.cause} ${cell.cure}`} />
        </div>
      )}
    </li>
  );
}

export function Notebook(props: { notebook: NonNullable<Snapshot['notebook']>; model: MonitorModel }): JSX.Element {
  const { notebook, model } = props;
  return (
    <section className="pm-section pm-notebook" aria-label="Notebook">
      <label className="pm-line pm-body" title="The same as %parallel on">
        <span className="pm-name">Run every cell in parallel</span>
        <input
          type="checkbox"
          role="switch"
          checked={notebook.is_on}
          onChange={() => void model.turnSwitch(!notebook.is_on)}
        />
      </label>
      {notebook.cells.length > 0 && (
        <details>
          <summary className="pm-body pm-quiet">Slow cells ({notebook.cells.length})</summary>
          <ul>
            {notebook.cells.map((cell, n) => (
              <Cell key={n} cell={cell} />
            ))}
          </ul>
        </details>
      )}
    </section>
  );
}
