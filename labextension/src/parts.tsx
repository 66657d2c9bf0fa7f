/** The small pieces that the sections share. */

import { LabIcon } from '@jupyterlab/ui-components';
import React from 'react';

export function Section(props: { title: string; aside?: string; children: React.ReactNode }): JSX.Element {
  return (
    <section className="pm-section" aria-label={props.title}>
      <h3>
        {props.title}
        <span>{props.aside}</span>
      </h3>
      {props.children}
    </section>
  );
}

export function IconButton(props: { icon: LabIcon; label: string; pressed?: boolean; onClick(): void }): JSX.Element {
  const { icon, label, pressed } = props;
  return (
    <button
      className="pm-button"
      title={label}
      aria-label={label}
      aria-pressed={pressed}
      onClick={() => props.onClick()}
    >
      <icon.react tag="span" />
    </button>
  );
}

/** Each part is a share of the whole. */
export function Bar(props: { label: string; parts: Record<string, number> }): JSX.Element {
  const parts = Object.entries(props.parts);
  const filled = Math.round(100 * parts.reduce((sum, [, share]) => sum + share, 0));
  return (
    <div className="pm-bar" role="progressbar" aria-label={props.label} aria-valuenow={filled}>
      {parts.map(([kind, share]) => (
        <span key={kind} data-kind={kind} style={{ width: `${100 * share}%` }} />
      ))}
    </div>
  );
}

/** The server puts code between backticks. */
export function Prose({ text }: { text: string }): JSX.Element {
  return <>{text.split('`').map((part, n) => (n % 2 ? <code key={n}>{part}</code> : part))}</>;
}
